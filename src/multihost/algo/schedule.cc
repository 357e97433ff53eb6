// The peer arithmetic of recursive doubling and of the pipeline's exchanges.
#include "multihost/algo/schedule.hpp"

namespace unisono::internal {
namespace {

int count_hosts(const Slices& slices) { return static_cast<int>(slices.bounds.size()) - 1; }

// Each host starts with its nearest neighbours, so that the hosts do not all send to the same one
// first.
void for_each_pair(int host, int hosts, FunctionRef<void(int to, int from)> visit) {
  for (int distance = 1; distance < hosts; ++distance)
    visit((host + distance) % hosts, (host + hosts - distance) % hosts);
}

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

Slices Slices::even(size_t count, int hosts, std::optional<int> idle) {
  const size_t owners = hosts - (idle ? 1 : 0);
  Slices slices;
  slices.bounds.reserve(hosts + 1);
  for (int host = 0; host <= hosts; ++host)
    slices.bounds.push_back(count * (host - (idle && host > *idle ? 1 : 0)) / owners);
  return slices;
}

void to_owners(const HostMap& map, int host, const Slices& slices, Post post) {
  for_each_pair(host, map.hosts(), [&](int to, int from) {
    for (const int piece : map.pieces_on(from)) {
      if (slices.count(host) != 0) post({from, false, host, piece});
    }
    for (const int piece : map.pieces_on(host)) {
      if (slices.count(to) != 0) post({to, true, to, piece});
    }
  });
}

void from_root(int host, int root, const Slices& slices, Post post) {
  if (host != root && slices.count(host) != 0) post({root, false, host});
  if (host != root) return;
  for_each_pair(host, count_hosts(slices), [&](int to, int /*from*/) {
    if (slices.count(to) != 0) post({to, true, to});
  });
}

void from_owners(int host, const Slices& slices, FunctionRef<bool(int)> wants, Post post) {
  for_each_pair(host, count_hosts(slices), [&](int to, int from) {
    if (slices.count(from) != 0 && wants(host)) post({from, false, from});
    if (slices.count(host) != 0 && wants(to)) post({to, true, host});
  });
}

}  // namespace unisono::internal
