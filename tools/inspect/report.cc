#include "inspect/report.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "core/text.hpp"

namespace unisono::tools {

const char* RankReport::state() const {
  if (life != Life::running)
    return std::array{"absent", "", "stopped", "left", "dead"}.at(static_cast<size_t>(life));
  return std::array{"outside", "in call", "in transfer", "on stream", "in connect", "in shrink"}.at(
      static_cast<size_t>(doing));
}

std::optional<internal::Millis> RankReport::longest_wait() const {
  if (waits.empty()) return std::nullopt;
  return std::ranges::max_element(waits, {}, &WaitReport::waited)->waited;
}

const RankReport* GroupReport::find(int rank) const {
  const auto found = std::ranges::lower_bound(ranks, rank, {}, &RankReport::rank);
  return found != ranks.end() && found->rank == rank ? &*found : nullptr;
}

std::string GroupReport::title() const {
  return name.empty() ? fmt::format("the unnamed group of size {}", size)
                      : "group " + internal::quote(name, 80);
}

void Survey::add(GroupReport group) {
  const auto known = std::ranges::find(groups, group.id, &GroupReport::id);
  if (group.id.empty() || known == groups.end()) return groups.push_back(std::move(group));
  if (!known->failure)
    std::tie(known->failure, known->timed_out_on) = std::pair(group.failure, group.timed_out_on);
  for (RankReport& rank : group.ranks) {
    const auto place = std::ranges::lower_bound(known->ranks, rank.rank, {}, &RankReport::rank);
    if (known->find(rank.rank) == nullptr) known->ranks.insert(place, std::move(rank));
  }
}

void Survey::subtract(const std::deque<Survey>& earlier) {
  constexpr uint64_t kEnoughCalls = 20;
  const auto calls_of = [](const GroupReport& group) {
    return group.ranks.at(0).totals.calls + group.ranks.at(0).totals.transfers;
  };
  const auto less = [](auto& now, auto before) { now -= std::min(now, before); };
  for (GroupReport& group : groups) {
    const GroupReport* same = nullptr;
    for (const Survey& survey : earlier) {
      const auto then = std::ranges::find(survey.groups, group.id, &GroupReport::id);
      if (then != survey.groups.end() &&
          (same == nullptr || calls_of(*then) + kEnoughCalls <= calls_of(group)))
        same = &*then;
    }
    if (group.id.empty() || same == nullptr) continue;
    for (RankReport& rank : group.ranks) {
      const RankReport* before = same->find(rank.rank);
      if (before == nullptr) continue;
      less(rank.totals.calls, before->totals.calls);
      less(rank.totals.transfers, before->totals.transfers);
      less(rank.totals.bytes, before->totals.bytes);
      less(rank.totals.last_arrivals, before->totals.last_arrivals);
      less(rank.totals.waited, before->totals.waited);
      less(rank.totals.elapsed, before->totals.elapsed);
    }
  }
}

}  // namespace unisono::tools
