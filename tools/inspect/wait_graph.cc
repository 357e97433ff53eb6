#include "inspect/wait_graph.hpp"

#include <algorithm>
#include <set>

namespace unisono::tools {
namespace {

bool holds_up(const RankReport& rank, const WaitReport& wait) {
  switch (wait.kind) {
    case WaitReport::Kind::connect:
      return rank.life == RankReport::Life::absent;
    case WaitReport::Kind::shrink:
      return rank.is_alive() && std::ranges::count(rank.waits, wait.kind, &WaitReport::kind) == 0;
    default:
      if (wait.sequence == 0) return std::ranges::count(wait.peers, rank.rank) != 0;
      return (wait.kind == WaitReport::Kind::stream ? rank.enqueued : rank.sequence) <
             wait.sequence;
  }
}

// The processes that have several ranks of one group.
std::set<std::string> processes_with_threads(std::span<const GroupReport* const> groups) {
  std::set<std::string> found;
  for (const GroupReport* group : groups) {
    std::set<std::string> seen;
    for (const RankReport& rank : group->ranks) {
      if (!seen.insert(rank.process).second) found.insert(rank.process);
    }
  }
  return found;
}

}  // namespace

bool WaitGraph::Wait::is_same_call(const Wait& other) const {
  return this == &other ||
         (group == other.group && report->kind == other.report->kind && report->peers.empty() &&
          other.report->peers.empty() && report->sequence == other.report->sequence);
}

WaitGraph::WaitGraph(std::span<const GroupReport* const> groups, bool as_job) {
  using Life = RankReport::Life;
  add_nodes(groups, as_job);
  // A stopped rank is the end of a chain, whatever it was doing, unless the whole job is stopped.
  const bool any_runs = std::ranges::count(nodes, Life::running, &Node::life) != 0;
  for (const GroupReport* group : groups) {
    for (const RankReport& rank : group->ranks) {
      for (const WaitReport& wait : rank.waits) {
        if (wait.is_notable() && (rank.life == Life::running || !any_runs))
          add_wait(*group, rank, wait);
      }
    }
  }
  std::ranges::stable_sort(waits, std::greater(), [](const Wait& it) { return it.report->waited; });
  // A rank that is blocked is held up by that call, whatever else it has pending.
  std::set<size_t> blocked;
  for (const Wait& wait : waits) {
    if (!wait.report->is_async) blocked.insert(wait.node);
  }
  std::erase_if(waits,
                [&](const Wait& it) { return it.report->is_async && blocked.contains(it.node); });
  for (size_t index = 0; index < waits.size(); ++index) {
    nodes[waits[index].node].waits.push_back(index);
    for (const Target& target : waits[index].targets)
      nodes[target.node].awaited_in.push_back(index);
  }
}

// A process takes its number from its largest group. That is right even if a smaller one was
// connected without Options::job_ranks.
void WaitGraph::add_nodes(std::span<const GroupReport* const> groups, bool as_job) {
  const std::set<std::string> threaded = processes_with_threads(groups);
  std::vector<const GroupReport*> by_size(groups.begin(), groups.end());
  std::ranges::stable_sort(by_size, std::greater(), &GroupReport::size);
  std::map<std::pair<std::string, int>, size_t> known;
  for (const GroupReport* group : by_size) {
    for (const RankReport& rank : group->ranks) {
      if (as_job && rank.process.empty()) continue;
      const int thread = threaded.contains(rank.process) ? rank.job_rank : -1;
      size_t index = nodes.size();
      if (as_job) index = known.try_emplace({rank.process, thread}, index).first->second;
      if (index == nodes.size()) nodes.push_back({as_job ? rank.job_rank : rank.rank, rank.life});
      if (nodes[index].life == RankReport::Life::left) nodes[index].life = rank.life;
      nodes[index].waited += rank.totals.waited;
      nodes_by_rank[&rank] = index;
    }
  }
  // A rank that has yet to connect is known only by its number. A group with a name is taken to
  // have been given the right ones, as PyTorch's are.
  for (const GroupReport* group : groups) {
    for (const RankReport& rank : group->ranks) {
      if (nodes_by_rank.contains(&rank)) continue;
      const auto same = group->name.empty()
                            ? nodes.end()
                            : std::ranges::find(nodes, rank.job_rank, &Node::number);
      nodes_by_rank[&rank] = same - nodes.begin();
      if (same == nodes.end()) nodes.push_back({rank.job_rank, rank.life});
    }
  }
}

void WaitGraph::add_wait(const GroupReport& group, const RankReport& rank,
                         const WaitReport& report) {
  Wait wait{node_of(rank), &group, &report};
  wait.needs_any = std::ranges::count(report.peers, any_source) != 0;
  const auto add_targets = [&](const auto& is_awaited) {
    for (const RankReport& other : group.ranks) {
      if (is_awaited(other)) wait.targets.push_back({node_of(other), &other});
    }
  };
  add_targets([&](const RankReport& other) {
    return wait.needs_any ? &other != &rank : holds_up(other, report);
  });
  // All have arrived, but one may have got no further.
  if (wait.targets.empty() && report.peers.empty() && rank.life == RankReport::Life::running)
    add_targets([](const RankReport& other) { return other.life != RankReport::Life::running; });
  // A rank that was not surveyed may yet send.
  if (wait.needs_any && std::ssize(group.ranks) < group.size) wait.targets.clear();
  waits.push_back(std::move(wait));
}

// A node with several waits has async calls or threads, and the end of any one may let it go on.
std::vector<size_t> WaitGraph::find_deadlock() const {
  std::vector<bool> is_free(nodes.size());
  const auto is_target_free = [&](const Target& target) -> bool { return is_free[target.node]; };
  const auto can_end = [&](size_t index) {
    const Wait& wait = waits[index];
    return std::ranges::all_of(wait.targets, is_target_free) ||
           (wait.needs_any && std::ranges::any_of(wait.targets, is_target_free));
  };
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (size_t node = 0; node < nodes.size(); ++node) {
      if (!is_free[node] &&
          (nodes[node].waits.empty() || std::ranges::any_of(nodes[node].waits, can_end)))
        is_free[node] = has_changed = true;
    }
  }

  std::vector<size_t> path;
  for (size_t node = std::find(is_free.begin(), is_free.end(), false) - is_free.begin();
       node < nodes.size();) {
    const size_t wait = nodes[node].waits[0];
    if (const auto seen = std::ranges::find(path, wait); seen != path.end())
      return {seen, path.end()};
    path.push_back(wait);
    node = std::ranges::find_if_not(waits[wait].targets, is_target_free)->node;
  }
  return {};
}

std::vector<size_t> WaitGraph::held_up_by(std::vector<size_t> ends) const {
  std::set<size_t> seen(ends.begin(), ends.end());
  const auto first = std::ssize(ends);
  for (size_t next = 0; next < ends.size(); ++next) {
    for (const size_t wait : nodes[ends[next]].awaited_in) {
      if (!waits[wait].needs_any && seen.insert(waits[wait].node).second)
        ends.push_back(waits[wait].node);
    }
  }
  return {ends.begin() + first, ends.end()};
}

}  // namespace unisono::tools
