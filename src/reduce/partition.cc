// Groups ranks into sets, and cuts the reduction tree into pieces that each lie in one set.
#include "reduce/partition.hpp"

#include <map>

namespace unisono::internal {

Partition::Partition(std::span<const int> labels) {
  std::map<int, int> set_by_label;
  for (const int label : labels) {
    const auto [entry, is_new] = set_by_label.emplace(label, sets());
    if (is_new) ranks_.emplace_back();
    ranks_[entry->second].push_back(ranks());
    set_of_.push_back(entry->second);
  }
  for (const std::vector<int>& own : ranks_) {
    std::vector<Subtree> forest;
    for (const int rank : own) append_subtree(forest, {rank, 1}, ranks());
    pieces_.insert(pieces_.end(), forest.begin(), forest.end());
  }
  std::ranges::sort(pieces_, {}, &Subtree::first);
  pieces_in_.resize(sets());
  for (int piece = 0; piece < std::ssize(pieces_); ++piece)
    pieces_in_[set_of(pieces_[piece].first)].push_back(piece);
}

}  // namespace unisono::internal
