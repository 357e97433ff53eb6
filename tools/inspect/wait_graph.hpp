// Who waits for whom, over all groups of a job.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "inspect/report.hpp"

namespace unisono::tools {

// The groups must outlive the graph.
struct WaitGraph {
  // One rank of the job, which may be in many groups: a process, or one of its threads.
  struct Node {
    int number;
    RankReport::Life life;
    std::chrono::nanoseconds waited = {};  // in all its groups
    std::vector<size_t> waits = {};        // its own, as indices into WaitGraph::waits
    std::vector<size_t> awaited_in = {};   // those that it holds up, the longest first
  };

  struct Target {
    size_t node;
    const RankReport* rank;
  };

  // A notable wait.
  struct Wait {
    // Whether both are the same collective, on different ranks.
    bool is_same_call(const Wait& other) const;

    size_t node;
    const GroupReport* group;
    const WaitReport* report;
    std::vector<Target> targets = {};
    bool needs_any = false;  // of the targets, rather than all
  };

  // Without `as_job`, there is one group, whose ranks keep their own numbers.
  WaitGraph(std::span<const GroupReport* const> groups, bool as_job);

  size_t node_of(const RankReport& rank) const { return nodes_by_rank.at(&rank); }

  // Waits that can never end, each for the node of the next, or none.
  std::vector<size_t> find_deadlock() const;
  // The nodes that wait for any of `ends`, directly or through others.
  std::vector<size_t> held_up_by(std::vector<size_t> ends) const;

  std::vector<Node> nodes;
  std::vector<Wait> waits;  // the longest first
  std::map<const RankReport*, size_t> nodes_by_rank;

 private:
  void add_nodes(std::span<const GroupReport* const> groups, bool as_job);
  void add_wait(const GroupReport& group, const RankReport& rank, const WaitReport& report);
};

}  // namespace unisono::tools
