// What the launcher's environment says about this process.
#pragma once

#include <optional>
#include <string>

namespace unisono::internal {

struct Launch {
  std::string launcher;
  int rank = 0;
  int size = 1;

  // Ranks meet through the store, if there is one. Otherwise by `job`, which is text that all ranks
  // of this job see, and no rank of another.
  std::string store = {};
  std::string token = {};
  std::string job = {};
};

// Nothing if no launcher started us. Throws `invalid_argument` if its variables are bad or half
// set.
std::optional<Launch> detect_launch();

}  // namespace unisono::internal
