#pragma once

#include <numeric>
#include <vector>

#include <unisono/unisono.hpp>

namespace unisono::tools {

// Like in_process, but rank r drives device r % `devices`.
inline std::vector<Communicator> threads_on(int devices, int ranks, const Options& options) {
  std::vector<DeviceId> ids(ranks);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<DeviceRank> local;
  local.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) local.push_back({rank % devices, rank});
  return Collectives(options.backend)
      .create_communicators(CliqueKey(ids), std::nullopt, local, options);
}

}  // namespace unisono::tools
