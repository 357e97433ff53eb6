// The peer arithmetic of recursive doubling and of the pipeline's exchanges.
#include "multihost/algo/schedule.hpp"

namespace unisono::internal {
namespace {

int count_surplus(int hosts) {
  return hosts - static_cast<int>(std::bit_floor(static_cast<unsigned>(hosts)));
}

}  // namespace

std::vector<Step> doubling_steps(int host, int hosts) {
  const int surplus = count_surplus(hosts);
  const bool is_paired = host < 2 * surplus;
  if (is_paired && host % 2 == 1) return {{host - 1, true, true, true}};

  std::vector<Step> steps;
  if (is_paired) steps.push_back({host + 1, false, true, false});
  const int place = is_paired ? host / 2 : host - surplus;
  for (int bit = 1; bit < hosts - surplus; bit *= 2) {
    const int other = place ^ bit;
    steps.push_back({other < surplus ? 2 * other : other + surplus, true, true, false});
  }
  if (is_paired) steps.push_back({host + 1, true, false, false});
  return steps;
}

size_t most_partials_in_a_step(const HostMap& map) {
  std::vector<std::vector<Subtree>> known(map.hosts());
  for (int host = 0; host < map.hosts(); ++host) {
    for (const int piece : map.pieces_on(host)) known[host].push_back(map.pieces()[piece]);
  }
  size_t most = 1;
  for (size_t pairs = count_surplus(map.hosts()); known.size() > 1; pairs = known.size() / 2) {
    std::vector<std::vector<Subtree>> next;
    for (size_t at = 0; at < known.size(); ++at) {
      std::vector<Subtree> parts = known[at];
      most = std::max(most, parts.size());
      if (next.size() < pairs) {
        most = std::max(most, known[++at].size());
        parts.insert(parts.end(), known[at].begin(), known[at].end());
        std::ranges::sort(parts, {}, &Subtree::first);
      }
      next.emplace_back();
      for (const Subtree part : parts) append_subtree(next.back(), part, map.ranks());
    }
    known = std::move(next);
  }
  return most;
}

HostTree::HostTree(const HostMap& map) : map_(map), levels_(1) {
  for (int host = 0; host < map.hosts(); ++host) {
    std::vector<Subtree>& own = levels_[0].partials.emplace_back();
    for (const int piece : map.pieces_on(host)) own.push_back(map.pieces()[piece]);
  }
  for (int level = 1; levels_.back().span < map.hosts(); ++level) {
    const int span = level == 1 ? kFirstRadix : kRadix * levels_.back().span;
    Level& next = levels_.emplace_back(Level{span});
    for (int first = 0; first < map.hosts(); first += span) {
      std::vector<Subtree> parts;
      for_each_part(level, first, [&](int part) {
        std::ranges::copy(partials(level - 1, part), std::back_inserter(parts));
      });
      std::ranges::sort(parts, {}, &Subtree::first);
      std::vector<Subtree>& merged = next.partials.emplace_back();
      for (const Subtree part : parts) append_subtree(merged, part, map.ranks());
      // At level 1, at least one of the parts is the holder's own.
      const size_t held =
          parts.size() - (level == 1 ? 1 : 0) + (span < map.hosts() ? merged.size() : 0);
      size_t& most = next.held_by_size[group_size(level, first)];
      most = std::max(most, held);
    }
  }
}

int HostTree::holder(int level, int host, int owner) const {
  const int first = first_host(level, host);
  const int size = group_size(level, host);
  return first + ((((owner - first) % size) + size) % size);
}

void HostTree::for_each_part(int level, int host, FunctionRef<void(int)> visit) const {
  const int first = first_host(level, host);
  for (int part = first; part < first + group_size(level, host); part += levels_[level - 1].span)
    visit(part);
}

size_t HostTree::most_partials_held(size_t slices) const {
  size_t total = 0;
  for (const Level& level : levels_) {
    size_t most = 0;
    for (const auto& [size, held] : level.held_by_size)
      most = std::max(most, (slices + size - 1) / size * held);
    total += most;
  }
  return total;
}

void for_each_message(const HostTree& tree, Phase phase, int host, int root,
                      std::span<const Slice> slices, FunctionRef<void(const Message&)> visit) {
  for (size_t index = 0; index < slices.size(); ++index) {
    const int owner = slices[index].owner;
    const auto pass = [&](int from, int to, Subtree part = {}) {
      if (from != to && (host == from || host == to))
        visit({host == from ? to : from, host == from, index, part});
    };
    if (slices[index].count == 0) continue;
    if (phase.kind == Phase::Kind::from_root) pass(root, owner);
    if (phase.kind == Phase::Kind::to_root) pass(owner, root);
    if (phase.level == 0) continue;

    const int upper = tree.holder(phase.level, host, owner);
    const auto connect = [&](int part) {
      const int lower = tree.holder(phase.level - 1, part, owner);
      if (phase.kind == Phase::Kind::down) return lower != root ? pass(upper, lower) : void();
      for (const Subtree partial : tree.partials(phase.level - 1, part))
        pass(lower, upper, partial);
    };
    host == upper ? tree.for_each_part(phase.level, host, connect) : connect(host);
  }
}

}  // namespace unisono::internal
