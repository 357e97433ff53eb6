#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include <unisono/communicator.hpp>

#include "bootstrap/host_backend.hpp"

namespace unisono::internal {

// The parent's ranks that form one group, in their new order. A wish has a `color` and a `key`.
template <class Wish>
std::vector<int> ranks_of_color(const std::vector<Wish>& wishes, int color) {
  std::vector<int> ranks;
  for (int rank = 0; color != no_color && std::cmp_less(rank, wishes.size()); ++rank) {
    if (wishes[rank].color == color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return wishes[rank].key; });
  return ranks;
}

// As Backend::split.
std::unique_ptr<LocalBackend> split_team(Team& team, int color, int key, const Options& options,
                                         const Error* refusal);

}  // namespace unisono::internal
