#include "inspect/verdict.hpp"

#include <algorithm>
#include <functional>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::tools {
namespace {

using namespace internal;
using Doing = RankReport::Doing;
using Life = RankReport::Life;
using Ranks = std::vector<RankReport>;

// Shorter waits are not notable, since a healthy job has many.
constexpr Millis kNotable{500};
constexpr size_t kMostDescribed = 4;

Ranks those(const Ranks& ranks, const std::function<bool(const RankReport&)>& holds) {
  Ranks chosen;
  std::ranges::copy_if(ranks, std::back_inserter(chosen), holds);
  return chosen;
}

std::string names(const Ranks& ranks) {
  std::vector<int> numbers(ranks.size());
  std::ranges::transform(ranks, numbers.begin(), &RankReport::rank);
  return name_ranks(numbers);
}

std::string subject(const Ranks& ranks, const char* one, const char* several) {
  return names(ranks) + " " + (ranks.size() == 1 ? one : several);
}

std::string whole_seconds(Millis time) {
  return time < std::chrono::seconds(1) ? format_duration(time)
                                        : fmt::format("{} s", time.count() / 1000);
}

bool has_waited_long(const RankReport& rank) { return rank.waited.value_or(Millis(0)) >= kNotable; }

std::string blocked_on(const RankReport& rank) {
  return fmt::format("has waited {} on a transfer or signal with {}", whole_seconds(*rank.waited),
                     name_source(rank.source));
}

std::string describe_absentee(const RankReport& rank, uint64_t sequence) {
  std::string text = fmt::format("rank {}, ", rank.rank);
  text += rank.sequence == 0          ? "which has made no call"
          : rank.sequence >= sequence ? "which has begun it"
                                      : fmt::format("whose last call was #{}", rank.sequence);
  if (rank.life == Life::stopped) return text + " and whose process is stopped";
  if (rank.life == Life::dead) return text + " and which has died";
  if (rank.life == Life::left) return text + " and which has left";
  return rank.doing == Doing::transfer ? text + " and which " + blocked_on(rank) : text;
}

std::string on_collective(const GroupReport& group, const RankReport& first) {
  const Ranks waiters = those(group.ranks, [&](const RankReport& rank) {
    return rank.doing == Doing::collective && rank.sequence == first.sequence;
  });
  Ranks absent =
      those(group.ranks, [&](const RankReport& rank) { return rank.sequence < first.sequence; });
  Ranks held = waiters;
  if (absent.empty()) {
    absent = those(group.ranks, [](const RankReport& rank) { return rank.life != Life::running; });
    std::erase_if(held, [](const RankReport& rank) { return rank.life != Life::running; });
  }
  if (held.empty()) return subject(waiters, "is", "are") + " stopped";

  std::string whom;
  for (const RankReport& rank : absent)
    whom += (whom.empty() ? "" : ", and for ") + describe_absentee(rank, first.sequence);
  if (absent.size() > kMostDescribed) whom = names(absent);
  if (absent.empty())
    whom = std::cmp_less(group.ranks.size(), group.size) ? "other hosts" : "its data to move";
  return fmt::format("{} waited {} in {} #{} for {}", subject(held, "has", "have"),
                     whole_seconds(*first.waited), first.call, first.sequence, whom);
}

std::optional<std::string> on_forming(const GroupReport& group, Doing doing, const char* call) {
  const Ranks inside =
      those(group.ranks, [&](const RankReport& rank) { return rank.doing == doing; });
  if (inside.empty()) return std::nullopt;
  const Ranks absent = those(group.ranks, [&](const RankReport& rank) {
    return rank.doing != doing && (rank.is_alive() || rank.life == Life::absent);
  });
  return fmt::format("{} in {}{}", subject(inside, "is", "are"), call,
                     absent.empty() ? "" : ", waiting for " + names(absent));
}

}  // namespace

std::string verdict_on(const GroupReport& group) {
  if (const auto text = on_forming(group, Doing::shrink, "shrink")) return *text;
  if (group.failure) return "the communicator has failed: " + *group.failure;
  if (const auto text = on_forming(group, Doing::connect, "connect")) return *text;

  const Ranks slow = those(group.ranks, has_waited_long);
  const Ranks waiters =
      those(slow, [](const RankReport& rank) { return rank.doing == Doing::collective; });
  if (!waiters.empty())
    return on_collective(group, std::ranges::max(waiters, {}, &RankReport::waited));

  std::string text;
  const auto add = [&](const std::string& clause) { text += (text.empty() ? "" : "; ") + clause; };
  for (const RankReport& rank : std::span(slow).first(std::min(slow.size(), kMostDescribed)))
    add(fmt::format("rank {} {}", rank.rank, blocked_on(rank)));
  if (slow.empty()) add("no rank has waited long");
  const auto that_are = [&](Life life) {
    return those(group.ranks, [&](const RankReport& rank) { return rank.life == life; });
  };
  if (const Ranks ranks = that_are(Life::stopped); !ranks.empty())
    add(subject(ranks, "is", "are") + " stopped");
  if (const Ranks ranks = that_are(Life::dead); !ranks.empty())
    add(subject(ranks, "has", "have") + " died");
  return text;
}

}  // namespace unisono::tools
