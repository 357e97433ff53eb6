// Reads this process's rank, size and job from the environment variables of its launcher.
#pragma once

#include <optional>
#include <string>

#include <unisono/options.hpp>

namespace unisono::internal {

// `unisono run` repeats its rank and size, as "RANK/SIZE", and its store in these variables. That
// tells its settings from a user's own.
constexpr const char* kRunPlaceVariable = "UNISONO_RUN_PLACE";
constexpr const char* kRunStoreVariable = "UNISONO_RUN_STORE";

struct Launch {
  std::string launcher;
  int rank = 0;
  int size = 1;

  // If `store` holds a URL, the ranks find each other through that store, with `token` as its
  // secret and `prefix` before every key. Otherwise they use `job`, a text that is the same on all
  // ranks of this job and differs between jobs.
  std::string store = {};
  std::string token = {};
  std::string prefix = {};
  std::string job = {};

  // Whether the launcher's PMIx server is the store. `prefix` applies to it too.
  bool uses_pmix = false;

  // Set, on all ranks, if the rank that serves a TCP store need not be rank 0. It says whether this
  // rank is the one.
  std::optional<bool> serves_store = {};
  // Whether the launcher says so.
  bool spans_hosts = false;
};

// Returns nothing if no launcher started this process. Throws `invalid_argument` if the variables
// are malformed, too few to connect with, or those of two launchers that cannot be put in order.
// Under a launcher that tells the size only through PMIx, it waits for that as `options` say.
std::optional<Launch> detect_launch(const Options& options = {});

}  // namespace unisono::internal
