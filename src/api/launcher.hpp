// What the launcher's environment says about this process.
#pragma once

#include <optional>
#include <string>

namespace unisono::internal {

struct Launch {
  std::string launcher;
  int rank = 0;
  int size = 1;

  // Our own launcher names a store. For the others, `job` is text that all ranks of this job see,
  // and no rank of another.
  std::string store = {};
  std::string token = {};
  std::string job = {};
};

// Nothing if no launcher started us. Throws `invalid_argument` if its variables are bad or half
// set, and `unsupported` if the job spans hosts.
std::optional<Launch> detect_launch();

}  // namespace unisono::internal
