// Reads this process's rank, size and job from the environment variables of its launcher.
#pragma once

#include <optional>
#include <string>

namespace unisono::internal {

struct Launch {
  std::string launcher;
  int rank = 0;
  int size = 1;

  // If `store` holds a URL, the ranks find each other through that store, with `token` as its
  // secret. Otherwise they use `job`, a text that is the same on all ranks of this job and differs
  // between jobs.
  std::string store = {};
  std::string token = {};
  std::string job = {};
};

// Returns nothing if no launcher started this process. Throws `invalid_argument` if a launcher's
// variables are malformed or only partly set.
std::optional<Launch> detect_launch();

}  // namespace unisono::internal
