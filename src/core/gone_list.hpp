// The ranks that one caller of shrink() names as gone, and the error when two callers differ.
//
// A caller ignores the ranks that it names, whatever they pass. Of the rest, it forms a group only
// with those that pass the same list. So groups that come from different lists share no rank.
#pragma once

#include <algorithm>
#include <vector>

#include <unisono/error.hpp>

namespace unisono::internal {

struct GoneList {
  bool names(int rank) const { return std::ranges::binary_search(ranks, rank); }
  // Whether this caller must fail because of `other`.
  bool conflicts_with(const GoneList& other) const {
    return !names(other.caller) && other.ranks != ranks;
  }
  // This caller's error: `aborted` if `other` names it, and otherwise `mismatch`.
  Error conflict_error(const GoneList& other) const;

  int caller = 0;
  std::vector<int> ranks = {};  // ascending
};

}  // namespace unisono::internal
