#include "inspect/straggler.hpp"

#include <algorithm>
#include <cmath>

namespace unisono::tools {
namespace {

double share_of(double part, double whole) { return whole > 0 ? std::min(part / whole, 1.0) : 0; }

}  // namespace

double waiting_share(const Statistics& totals) {
  return share_of(static_cast<double>(totals.waited.count()),
                  static_cast<double>(totals.elapsed.count()));
}

double last_share(const Statistics& totals) {
  return share_of(static_cast<double>(totals.last_arrivals), static_cast<double>(totals.calls));
}

// The straggler is the rank that waits least. Chance alone makes some rank do so, so it must also
// be last far more often than the others, or else hardly wait at all. The second is for sends, and
// for steps with many calls, in which a slow rank is late only for the first.
std::optional<Straggler> find_straggler(const GroupReport& group) {
  constexpr uint64_t kLeastCalls = 10;
  constexpr double kLeastLoss = 0.1;
  constexpr double kDeviations = 3;
  constexpr double kHardly = 0.25;
  if (group.ranks.size() < 2 || !std::ranges::all_of(group.ranks, &RankReport::is_alive))
    return std::nullopt;
  const RankReport& least = *std::ranges::min_element(
      group.ranks, {}, [](const RankReport& rank) { return waiting_share(rank.totals); });
  const auto mean_of_others = [&](double (*share)(const Statistics&)) {
    double sum = 0;
    for (const RankReport& rank : group.ranks) sum += &rank != &least ? share(rank.totals) : 0;
    return sum / static_cast<double>(group.ranks.size() - 1);
  };
  const double waiting = mean_of_others(waiting_share);
  const double own_waiting = waiting_share(least.totals);
  const auto lasts = static_cast<double>(least.totals.last_arrivals);
  const double usual_lasts = mean_of_others(last_share) * static_cast<double>(least.totals.calls);
  const bool is_often_last = lasts - usual_lasts > kDeviations * std::sqrt(lasts + usual_lasts);
  if (least.totals.calls + least.totals.transfers < kLeastCalls ||
      waiting - own_waiting < kLeastLoss || (!is_often_last && own_waiting > kHardly * waiting))
    return std::nullopt;
  return Straggler{&least, waiting, is_often_last};
}

}  // namespace unisono::tools
