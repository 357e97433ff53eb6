#include "inspect/verdict.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "inspect/straggler.hpp"
#include "inspect/wait_graph.hpp"

namespace unisono::tools {
namespace {

using namespace internal;

class Wording {
  using Kind = WaitReport::Kind;
  using Life = RankReport::Life;
  using Nodes = std::vector<size_t>;
  using Wait = WaitGraph::Wait;

 public:
  Wording(std::span<const GroupReport* const> groups, bool as_job)
      : groups_(groups), graph_(groups, as_job) {}

  Verdict run() {
    if (!graph_.waits.empty()) verdict_.longest_wait = graph_.waits[0].report->waited;
    tell_deadlock();
    for (const Wait& wait : graph_.waits) tell_chain_that_ends_in(wait);
    tell_failure();
    if (clauses_ == 0) tell_straggler();
    if (clauses_ == 0) add("no rank has waited long");
    if (graph_.waits.empty()) tell_pending_transfer();
    tell_those_that_are(Life::stopped, "is stopped", "are stopped");
    tell_those_that_are(Life::dead, "has died", "have died");
    verdict_.at_fault = numbers_of({blamed_.begin(), blamed_.end()});
    return verdict_;
  }

 private:
  static constexpr size_t kMostClauses = 4;
  static constexpr size_t kMostLinks = 6;

  void add(const std::string& clause) {
    if (clauses_ <= kMostClauses)
      verdict_.text +=
          (clauses_ == 0 ? "" : "; ") + (clauses_ < kMostClauses ? clause : "and more");
    ++clauses_;
  }

  std::vector<int> numbers_of(const Nodes& nodes) const {
    std::set<int> numbers;
    for (const size_t node : nodes) numbers.insert(graph_.nodes[node].number);
    return {numbers.begin(), numbers.end()};
  }

  std::string names(const Nodes& nodes) const { return name_ranks(numbers_of(nodes)); }

  std::string subject(const Nodes& nodes, const char* one, const char* several) const {
    return names(nodes) + " " + (numbers_of(nodes).size() == 1 ? one : several);
  }

  std::string where(const GroupReport& group) const {
    return groups_.size() > 1 ? " of " + group.title() : "";
  }

  // "waited 42 s in all_reduce #118 of group 'tp' for "
  std::string waited_for(const Wait& wait) const {
    const WaitReport& report = *wait.report;
    const auto seconds = std::chrono::floor<std::chrono::seconds>(report.waited);
    return fmt::format("waited {} in {}{}{}{}{} for ",
                       format_duration(seconds.count() != 0 ? seconds : report.waited),
                       report.is_async && report.kind != Kind::stream ? "async " : "", report.call,
                       report.sequence != 0 ? fmt::format(" #{}", report.sequence) : "",
                       report.kind == Kind::stream ? " on the GPU" : "", where(*wait.group));
  }

  // The waits of `chain`, each of which is for the rank of the next. The text ends in "for ".
  std::string links(const Nodes& first_waiters, std::span<const Wait* const> chain) const {
    std::string text = subject(first_waiters, "has ", "have ") + waited_for(*chain[0]);
    for (size_t link = 1; link < chain.size(); ++link) {
      if (link < kMostLinks || link + 1 == chain.size()) {
        text += names({chain[link]->node}) + ", which has " + waited_for(*chain[link]);
      } else if (link == kMostLinks) {
        text += "more ranks, and so for ";
      }
    }
    return text;
  }

  void tell_deadlock() {
    std::vector<const Wait*> cycle;
    for (const size_t wait : graph_.find_deadlock()) cycle.push_back(&graph_.waits[wait]);
    if (cycle.empty()) return;
    for (const Wait* wait : cycle) blamed_.insert(wait->node);
    const bool is_sure =
        std::ranges::none_of(cycle, [](const Wait* it) { return it->report->is_async; });
    add((is_sure ? "deadlock: " : "deadlock, unless a rank is busy beside its async call: ") +
        links({cycle[0]->node}, cycle) + names({cycle[0]->node}));
  }

  std::string describe_end(const RankReport& rank, const WaitReport& wait) const {
    if (rank.life == Life::absent) return ", which has not connected";
    std::string text;
    if (wait.kind == Kind::collective) {
      text = rank.sequence == 0
                 ? std::string(", which has made no call") + (groups_.size() > 1 ? " in it" : "")
             : rank.sequence >= wait.sequence
                 ? ", which has begun it"
                 : fmt::format(", whose last call was #{}", rank.sequence);
    }
    const char* joint = text.empty() ? ", " : " and ";
    if (rank.life == Life::stopped) return text + joint + "whose process is stopped";
    if (rank.life == Life::dead) return text + joint + "which has died";
    if (rank.life == Life::left) return text + joint + "which has left";
    if (text.empty()) return ", which is blocked in no call";
    return text;
  }

  // What a wait is for, if not for certain ranks of the survey.
  static std::string describe_other(const Wait& wait) {
    const bool has_other_hosts = std::ssize(wait.group->ranks) < wait.group->size;
    if (wait.needs_any) return "any rank";
    if (!wait.report->peers.empty())
      return fmt::format("that group's rank {}, on another host", wait.report->peers[0]);
    if (has_other_hosts) return "other hosts";
    return wait.report->kind == Kind::stream ? "a stream, although all ranks have enqueued it"
                                             : "its data to move";
  }

  Nodes ranks_in(const Wait& call) const {
    Nodes nodes;
    for (const Wait& wait : graph_.waits) {
      if (wait.is_same_call(call)) nodes.push_back(wait.node);
    }
    return nodes;
  }

  // The longest wait for `node` by a rank that is not `seen`, or null.
  const Wait* wait_for(size_t node, const std::set<size_t>& seen) const {
    for (const size_t index : graph_.nodes[node].awaited_in) {
      const Wait& wait = graph_.waits[index];
      if (!wait.needs_any && !seen.contains(wait.node)) return &wait;
    }
    return nullptr;
  }

  // Goes back from `last`, for as long as somebody waits for one of the ranks in the call.
  std::vector<const Wait*> chain_to(const Wait& last) const {
    std::vector<const Wait*> chain;
    std::set<size_t> seen;
    for (const Wait* call = &last; call != nullptr;) {
      for (const size_t node : ranks_in(*call)) seen.insert(node);
      const auto awaited = std::ranges::find_if(graph_.waits, [&](const Wait& wait) {
        return wait.is_same_call(*call) && wait_for(wait.node, seen) != nullptr;
      });
      const bool is_first = awaited == graph_.waits.end();
      chain.insert(chain.begin(), is_first ? call : &*awaited);
      call = is_first ? nullptr : wait_for(awaited->node, seen);
    }
    return chain;
  }

  void tell_chain_that_ends_in(const Wait& last) {
    Nodes ends;
    std::string whom;
    for (const auto& [node, rank] : last.targets) {
      if (last.needs_any || !graph_.nodes[node].waits.empty() || !blamed_.insert(node).second)
        continue;
      ends.push_back(node);
      whom +=
          (whom.empty() ? "" : ", and for ") + names({node}) + describe_end(*rank, *last.report);
    }
    if (ends.size() > kMostClauses) whom = names(ends);
    const auto is_same = [&](const Wait* other) { return other->is_same_call(last); };
    if (ends.empty()) {
      const bool leads_on = !last.targets.empty() && !last.needs_any;
      if (leads_on || blamed_.contains(last.node) || std::ranges::any_of(told_, is_same)) return;
      whom = describe_other(last);
    }
    told_.push_back(&last);
    if (clauses_ > kMostClauses) return;
    const std::vector<const Wait*> chain = chain_to(last);
    const Nodes waiters = ranks_in(*chain[0]);
    const Nodes held = graph_.held_up_by(ends);
    const bool needs_summary = !ends.empty() && (chain.size() > 1 || held.size() > waiters.size());
    add((needs_summary ? subject(ends, "holds up ", "hold up ") + names(held) + ": " : "") +
        links(waiters, chain) + whom);
  }

  // A slow rank makes its peers late in their other groups. It is the one that waits least in all.
  void tell_straggler() {
    std::map<std::pair<std::chrono::nanoseconds, double>, std::pair<Straggler, const GroupReport*>>
        found;
    for (const GroupReport* group : groups_) {
      if (const std::optional<Straggler> slow = find_straggler(*group)) {
        const auto waited = graph_.nodes[graph_.node_of(*slow->rank)].waited;
        found.try_emplace({waited, -slow->others_waiting}, *slow, group);
      }
    }
    if (found.empty()) return;
    const auto& [slow, group] = found.begin()->second;
    const size_t node = graph_.node_of(*slow.rank);
    blamed_.insert(node);
    const std::string evidence =
        slow.is_often_last
            ? fmt::format("was last in {:.0f}% of calls", 100 * last_share(slow.rank->totals))
            : "hardly waited in the calls";
    add(fmt::format("{} {}{}, and the others waited {:.0f}% of the time", names({node}), evidence,
                    where(*group), 100 * slow.others_waiting));
  }

  void tell_failure() {
    for (const GroupReport* group : groups_) {
      if (!group->failure) continue;
      add(fmt::format("{} has failed: {}", groups_.size() > 1 ? group->title() : "the communicator",
                      *group->failure));
      verdict_.has_timed_out |= !group->timed_out_on.empty();
      for (const int late : group->timed_out_on) {
        if (const RankReport* rank = group->find(late)) blamed_.insert(graph_.node_of(*rank));
      }
    }
  }

  // The rank may be polling for it, or waiting for its callback.
  void tell_pending_transfer() {
    for (const GroupReport* group : groups_) {
      for (const RankReport& rank : group->ranks) {
        const auto pending = std::ranges::find_if(rank.waits, &WaitReport::is_long);
        if (pending == rank.waits.end() || pending->is_notable()) continue;
        return add(fmt::format("{} has had an async {}{} pending for {}",
                               names({graph_.node_of(rank)}), pending->call, where(*group),
                               format_duration(pending->waited)));
      }
    }
  }

  void tell_those_that_are(Life life, const char* one, const char* several) {
    if (!graph_.waits.empty()) return;
    Nodes nodes;
    for (size_t node = 0; node < graph_.nodes.size(); ++node) {
      if (graph_.nodes[node].life == life) nodes.push_back(node);
    }
    if (!nodes.empty()) add(subject(nodes, one, several));
  }

  std::span<const GroupReport* const> groups_;
  WaitGraph graph_;
  Verdict verdict_;
  size_t clauses_ = 0;
  std::set<size_t> blamed_;
  std::vector<const Wait*> told_;
};

}  // namespace

std::vector<JobReport> find_jobs(const Survey& found) {
  std::map<std::string, std::vector<const GroupReport*>> unvisited;  // groups, by process
  for (const GroupReport& group : found.groups) {
    for (const RankReport& rank : group.ranks) {
      if (!rank.process.empty()) unvisited[rank.process].push_back(&group);
    }
  }
  std::vector<JobReport> jobs;
  std::set<const GroupReport*> taken;
  for (const GroupReport& first : found.groups) {
    if (!taken.insert(&first).second) continue;
    std::vector<const GroupReport*> groups{&first};
    for (size_t next = 0; next < groups.size(); ++next) {
      for (const RankReport& rank : groups[next]->ranks) {
        for (const GroupReport* other : std::exchange(unvisited[rank.process], {})) {
          if (taken.insert(other).second) groups.push_back(other);
        }
      }
    }
    std::ranges::sort(groups);
    jobs.push_back({groups, Wording(groups, /*as_job=*/true).run()});
  }
  return jobs;
}

Verdict verdict_on(const GroupReport& group) {
  const std::array groups{&group};
  return Wording(groups, /*as_job=*/false).run();
}

bool has_news(const GroupReport& group) {
  const auto stands_out = [&](const RankReport& rank) {
    const bool is_ill =
        rank.life == RankReport::Life::stopped || rank.life == RankReport::Life::dead;
    return (is_ill && group.size > 1) || std::ranges::any_of(rank.waits, &WaitReport::is_notable);
  };
  return group.failure || find_straggler(group) || std::ranges::any_of(group.ranks, stands_out);
}

}  // namespace unisono::tools
