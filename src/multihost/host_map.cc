// Groups ranks by host, and cuts the reduction tree into pieces that each lie on one host.
#include "multihost/host_map.hpp"

#include <map>

namespace unisono::internal {

HostMap::HostMap(std::span<const int> labels) : fewest_ranks_(static_cast<int>(labels.size())) {
  std::map<int, int> host_by_label;
  for (const int label : labels) {
    const auto [entry, is_new] = host_by_label.emplace(label, hosts());
    if (is_new) ranks_.emplace_back();
    ranks_[entry->second].push_back(ranks());
    host_of_.push_back(entry->second);
  }
  for (const std::vector<int>& own : ranks_) {
    std::vector<Subtree> forest;
    for (const int rank : own) append_subtree(forest, {rank, 1}, ranks());
    pieces_.insert(pieces_.end(), forest.begin(), forest.end());
    fewest_ranks_ = std::min(fewest_ranks_, static_cast<int>(own.size()));
  }
  std::ranges::sort(pieces_, {}, &Subtree::first);
  pieces_on_.resize(hosts());
  for (int piece = 0; piece < std::ssize(pieces_); ++piece)
    pieces_on_[host_of(pieces_[piece].first)].push_back(piece);
}

}  // namespace unisono::internal
