// What each launcher's environment variables say about this process. Variables are inherited, so
// several launchers may have a claim at once; launcher.cc chooses among them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <unisono/error.hpp>
#include <unisono/options.hpp>

#include "net/address.hpp"

namespace unisono::internal {

struct LaunchClaim {
  enum class Kind {
    user,         // UNISONO_RANK and UNISONO_SIZE, not from `unisono run`
    hand_set,     // RANK and WORLD_SIZE, not from torchrun
    unisono_run,  // the rest are launchers
    slurm,
    sizeless,  // one that gives a rank, and the size only through its own protocol
    other,
  };

  Kind kind;
  std::string launcher;
  // The variables that state the claim. The farthest ancestor that has the same values is the
  // process that this launcher started.
  std::vector<const char*> variables = {};

  std::optional<int> rank = {};
  std::optional<int> size = {};
  // Why the rank or the size is missing, or else why the ranks need UNISONO_STORE.
  std::optional<Error> problem = {};

  // Texts that differ between jobs. One is equal on the ranks of a host, the other on all ranks.
  std::string local_job = {};
  std::string job = {};

  bool spans_hosts = false;
  bool has_pmix = false;  // whether PMIx can tell the size, and be the store across hosts
  std::optional<Address> store_address = {};  // where a rank can serve a store for the others
  std::optional<bool> serves_store = {};      // as in Launch

  bool is_complete() const { return rank && size; }
};

// In order of preference, for claims that agree and are nested equally deep.
std::vector<LaunchClaim> read_launch_claims();

// Completes a sizeless claim that has PMIx.
void ask_for_size(LaunchClaim& claim, const Options& options);

}  // namespace unisono::internal
