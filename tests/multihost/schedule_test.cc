// The schedules across hosts, as pure functions, and the reduction tree that they must preserve.
#include "multihost/algo/schedule.hpp"

#include <bitset>
#include <numeric>

#include "core/token.hpp"
#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::internal {
namespace {

const std::vector<int> kHostCounts{2, 3, 4, 5, 6, 7, 8, 13, 31, 100, 257, 1000, 4095, 4096};

HostMap consecutive(int hosts, int each) {
  std::vector<int> labels(static_cast<size_t>(hosts) * each);
  for (size_t rank = 0; rank < labels.size(); ++rank) labels[rank] = static_cast<int>(rank) / each;
  return HostMap(labels);
}

HostMap scattered(int ranks, int hosts, uint64_t seed) {
  std::vector<int> labels(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    labels[rank] = static_cast<int>(scramble((seed << 20) + (rank / (1 + (seed % 3)))) % hosts);
  return HostMap(labels);
}

TEST(Schedule, RecursiveDoublingTellsEveryHostOfEveryOtherOnceInLogSteps) {
  using Known = std::bitset<4096>;
  for (const int hosts : kHostCounts) {
    std::vector<std::vector<Step>> steps;
    std::vector<Known> known(hosts);
    for (int host = 0; host < hosts; ++host)
      known[host].set(host), steps.push_back(doubling_steps(host, hosts));
    std::map<std::pair<int, int>, Known> in_flight;
    std::vector<size_t> done(hosts);
    std::vector<bool> has_sent(hosts);
    const int allowed = static_cast<int>(std::bit_width(static_cast<unsigned>(hosts))) +
                        (std::has_single_bit(static_cast<unsigned>(hosts)) ? -1 : 1);
    for (int time = 0; time < allowed; ++time) {
      for (int host = 0; host < hosts; ++host) {
        if (done[host] == steps[host].size() || has_sent[host] || !steps[host][done[host]].sends)
          continue;
        has_sent[host] =
            in_flight.emplace(std::pair(host, steps[host][done[host]].peer), known[host]).second;
      }
      for (int host = 0; host < hosts; ++host) {
        if (done[host] == steps[host].size()) continue;
        const Step& step = steps[host][done[host]];
        if (step.receives) {
          const auto message = in_flight.extract({step.peer, host});
          if (!message) continue;
          ASSERT_TRUE(step.is_final || (known[host] & message.mapped()).none()) << hosts;
          known[host] = step.is_final ? message.mapped() : known[host] | message.mapped();
        }
        ++done[host];
        has_sent[host] = false;
      }
    }
    EXPECT_TRUE(in_flight.empty()) << hosts;
    for (int host = 0; host < hosts; ++host)
      ASSERT_EQ(known[host].count(), static_cast<size_t>(hosts)) << host << " of " << hosts;
  }
}

// Sends add a hash of their message and receives take it away, so only a perfect match leaves 0.
struct Ledger {
  explicit Ledger(const Slices& all)
      : slices(all), sent(all.bounds.size()), received(all.bounds.size()) {}

  auto of(int host) {
    return [this, host](const Message& message) {
      const uint64_t from = message.is_send ? host : message.peer;
      const uint64_t to = message.is_send ? message.peer : host;
      const uint64_t hash = scramble((from << 48) + (to << 32) +
                                     (static_cast<uint64_t>(message.owner) << 16) + message.piece);
      balance += message.is_send ? hash : -hash;
      (message.is_send ? sent : received)[host] += slices.count(message.owner);
      if (!message.is_send)
        arrivals +=
            scramble((to << 32) + (static_cast<uint64_t>(message.owner) << 16) + message.piece);
    };
  }

  const Slices& slices;
  std::vector<size_t> sent;
  std::vector<size_t> received;
  uint64_t balance = 0;
  uint64_t arrivals = 0;
};

void expect_all_reduce(const HostMap& map, bool is_optimal) {
  const int hosts = map.hosts();
  const size_t count = (size_t{7} * hosts) + 3;
  const Slices slices = Slices::even(count, hosts);
  Ledger ledger(slices);
  uint64_t wanted = 0;
  for (int host = 0; host < hosts; ++host) {
    to_owners(map, host, slices, ledger.of(host));
    from_owners(host, slices, [](int) { return true; }, ledger.of(host));
    const uint64_t to = static_cast<uint64_t>(host) << 32;
    for (int piece = 0; piece < std::ssize(map.pieces()); ++piece) {
      if (map.host_of(map.pieces()[piece].first) != host)
        wanted += scramble(to + (to >> 16) + piece);
    }
    for (uint64_t owner = 0; std::cmp_less(owner, hosts); ++owner)
      wanted += std::cmp_equal(owner, host) ? 0 : scramble(to + (owner << 16));
  }
  EXPECT_EQ(ledger.balance, 0U) << hosts;
  EXPECT_EQ(ledger.arrivals, wanted) << hosts;
  if (!is_optimal) return;
  EXPECT_EQ(std::reduce(ledger.sent.begin(), ledger.sent.end()), 2 * count * (hosts - 1));
  EXPECT_LE(std::ranges::max(ledger.sent), size_t{2} * (hosts - 1) * ((count / hosts) + 1));
}

TEST(Schedule, AnAllReduceDeliversEverySliceOnceAndSendsTheLeastPossible) {
  for (const int hosts : kHostCounts) {
    if (hosts != 4095) expect_all_reduce(consecutive(hosts, hosts == 4096 ? 8 : 1), true);
  }
  for (const int each : {2, 4, 8}) expect_all_reduce(consecutive(13, each), true);
  for (uint64_t seed = 0; seed < 20; ++seed) expect_all_reduce(scattered(60, 9, seed), false);
}

TEST(Schedule, ABroadcastReachesEachHostOnce) {
  for (const int hosts : {2, 3, 8, 100, 4096}) {
    for (const size_t count : {size_t{1}, size_t{10'007}}) {
      const int root = hosts / 3;
      const Slices slices = Slices::even(count, hosts, root);
      if (hosts == 4096 && count == 1) continue;
      Ledger ledger(slices);
      for (int host = 0; host < hosts; ++host) {
        from_root(host, root, slices, ledger.of(host));
        from_owners(host, slices, [&](int other) { return other != root; }, ledger.of(host));
        ASSERT_EQ(ledger.received[host], host == root ? 0 : count);
        ASSERT_LE(ledger.sent[host], count + hosts);
      }
      EXPECT_EQ(ledger.balance, 0U);
    }
  }
}

TEST(Schedule, ConsecutiveRanksNeedFewPartialResults) {
  EXPECT_EQ(most_partials_in_a_step(consecutive(4096, 8)), 1U);
  EXPECT_LE(most_partials_in_a_step(consecutive(4095, 3)), 28U);
  EXPECT_EQ(most_partials_in_a_step(HostMap(std::array{0, 1, 0, 1, 0, 1})), 3U);
}

TEST(Subtrees, ReducedHostByHostGiveTheReferencesBits) {
  using reference::Data;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    const test::Scenario scenario = test::Scenario::random(seed, 6000);
    const auto ranks = static_cast<int>(2 + (seed % 37));
    const Reducer reducer{scenario.dtype, scenario.op, ranks};
    const HostMap map = scattered(ranks, 3, seed);
    if (map.hosts() == 1) continue;
    std::vector<Data> inputs;
    inputs.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      inputs.push_back(
          reference::random_values(scenario.dtype, scenario.count, (seed * 64) + rank));

    std::deque<Data> partials;
    std::vector<const std::byte*> pointers;
    for (const Subtree piece : map.pieces()) {
      std::vector<Subtree> leaves;
      std::vector<const std::byte*> data;
      for (int rank = piece.first; rank < piece.first + piece.count; ++rank)
        leaves.push_back({rank, 1}), data.push_back(inputs[rank].data());
      reducer.fold(leaves, data, 0, scenario.count,
                   partials.emplace_back(scenario.count * size_of(reducer.type_of(piece))).data());
      pointers.push_back(partials.back().data());
    }
    Data result(inputs[0].size());
    reducer.fold(map.pieces(), pointers, 0, scenario.count, result.data());
    ASSERT_EQ(reference::count_differences(scenario.dtype, result,
                                           reference::reduce(scenario.dtype, scenario.op, inputs)),
              0U)
        << scenario;
  }
}

}  // namespace
}  // namespace unisono::internal
