#include "inspect/straggler.hpp"

#include <algorithm>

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

// The straggler is the rank that waits least. Arrivals alone would mislead: some rank is last even
// when all are within a microsecond. And a slow rank is late only for the first call of each step,
// so it need only be last as often as the others are.
std::optional<Straggler> find_straggler(const GroupReport& group) {
  constexpr uint64_t kLeastCalls = 10;
  constexpr double kLeastLoss = 0.1;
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
  if (least.totals.calls < kLeastCalls || waiting - waiting_share(least.totals) < kLeastLoss ||
      least.totals.last_arrivals == 0 || last_share(least.totals) < mean_of_others(last_share))
    return std::nullopt;
  return Straggler{&least, waiting};
}

}  // namespace unisono::tools
