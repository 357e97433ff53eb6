// The schedules across hosts, as pure functions, and the reduction tree that they must preserve.
#include "multihost/algo/schedule.hpp"

#include <bitset>

#include "core/token.hpp"
#include "multihost/algo/chunk_plan.hpp"
#include "multihost/net_staging.hpp"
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

// A call of f32 whose longest block has `bytes`. No plan looks at the data.
Call call_of(Collective collective, size_t bytes, int root = 0) {
  Call call(collective, {}, {}, Op::sum, root);
  call.dtype = DType::f32;
  call.count = bytes / sizeof(float);
  call.in.block_bytes = call.out.block_bytes = bytes;
  static const std::byte nothing{};
  call.in.whole = {&nothing, 0};
  call.out.whole = {const_cast<std::byte*>(&nothing), 0};
  return call;
}

struct Cost {
  bool operator==(const Cost&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Cost& cost) {
    return out << cost.trips << " trips, " << cost.messages << " messages of at least "
               << cost.shortest << " bytes, " << cost.bytes << " bytes, " << cost.peers << " peers";
  }

  size_t trips = 0;     // of one chunk
  size_t messages = 0;  // these three at the busiest host
  size_t bytes = 0;
  size_t peers = 0;
  size_t shortest = SIZE_MAX;
};

// Runs a plan on all hosts, with counts of ranks for data. Checks that sends match receives in
// order, that a host sends only what it has, and that each result reaches whoever needs it.
class PlanRun {
 public:
  PlanRun(const HostMap& map, const Call& call)
      : map_(map), shape_(call.shape()), tree_(map), plan_(tree_, call, call.block_bytes()) {
    for (const HostSize host : map.sizes())
      EXPECT_LE(plan_.layout(host).bytes, host.ranks * kPipelineBytes);
    size_t elements = 0;
    for (size_t index = 0; index < plan_.chunks(); ++index) {
      const Chunk chunk = plan_.chunk(index);
      elements += chunk.count();
      run(chunk);
    }
    EXPECT_EQ(elements * plan_.element_bytes(),
              call.block_bytes() * (plan_.has_blocks() ? map.ranks() : 1));
  }

  size_t total_bytes() const { return total_bytes_; }

  Cost cost() const {
    Cost cost{.trips = plan_.phases().size(), .shortest = shortest_};
    for (const auto& [host, sent] : sent_) {
      cost.messages = std::max(cost.messages, sent.messages);
      cost.bytes = std::max(cost.bytes, sent.bytes);
      cost.peers = std::max(cost.peers, sent.peers.size());
    }
    return cost;
  }

 private:
  struct Sent {
    size_t messages = 0;
    size_t bytes = 0;
    std::set<int> peers;
  };
  // From, to, slice, and the partial result's first rank and number of ranks.
  using Edge = std::array<int, 5>;

  // How many ranks' inputs `host` has of a slice.
  int& held(int host, size_t slice) { return held_[(slice * map_.hosts()) + host]; }

  void run(const Chunk& chunk) {
    held_.assign(chunk.slices.size() * map_.hosts(), 0);
    for_each_holding(chunk, [&](int host, int owner, int& ranks) {
      if (host == (shape_.rooted() ? plan_.root_host() : owner)) ranks = map_.ranks();
      if (shape_.reduces) ranks = static_cast<int>(map_.ranks_on(host).size());
    });
    for (const Phase phase : plan_.phases()) run(chunk, phase);
    int missing = 0;
    for_each_holding(chunk, [&](int host, int owner, int& ranks) {
      const int only = shape_.out.root_only ? plan_.root_host() : shape_.in.per_rank ? owner : host;
      missing += host == only && ranks != map_.ranks() ? 1 : 0;
    });
    EXPECT_EQ(missing, 0);
  }

  void for_each_holding(const Chunk& chunk, FunctionRef<void(int, int, int&)> visit) {
    for (size_t slice = 0; slice < chunk.slices.size(); ++slice) {
      for (int host = 0; host < map_.hosts(); ++host)
        visit(host, chunk.slices[slice].owner, held(host, slice));
    }
  }

  void run(const Chunk& chunk, Phase phase) {
    std::array<std::vector<Edge>, 2> listed;  // by receivers, and by senders
    for (int host = 0; host < map_.hosts(); ++host) {
      for_each_message(tree_, phase, host, plan_.root_host(), chunk.slices, [&](const Message& it) {
        listed[it.is_send].push_back({it.is_send ? host : it.peer, it.is_send ? it.peer : host,
                                      static_cast<int>(it.slice), it.part.first, it.part.count});
      });
    }
    for (std::vector<Edge>& edges : listed)
      std::ranges::stable_sort(edges, {}, [](const Edge& it) { return std::pair(it[0], it[1]); });
    ASSERT_EQ(listed[0], listed[1]);
    const bool is_up = phase.kind == Phase::Kind::up;
    for (const auto [from, to, slice, first, count] : listed[0]) {
      ASSERT_GE(held(from, slice), is_up ? count : map_.ranks());
      held(from, slice) -= is_up ? count : 0;
      held(to, slice) = is_up ? held(to, slice) + count : map_.ranks();
      const size_t bytes = chunk.slices[slice].count * plan_.element_bytes();
      Sent& sent = sent_[from];
      ++sent.messages, sent.bytes += bytes, sent.peers.insert(to);
      total_bytes_ += bytes;
      shortest_ = std::min(shortest_, bytes);
    }
  }

  const HostMap& map_;
  const Shape& shape_;
  HostTree tree_;
  ChunkPlan plan_;
  std::vector<int> held_;
  std::map<int, Sent> sent_;
  size_t total_bytes_ = 0;
  size_t shortest_ = SIZE_MAX;
};

TEST(Schedule, LargeCallsDeliverEverySliceAndSendTheLeastPossible) {
  for (const int hosts : {2, 3, 7, 8, 9, 13, 31, 33, 100, 257}) {
    for (const int each : {1, 4}) {
      SCOPED_TRACE(testing::Message() << hosts << " hosts of " << each);
      const HostMap map = consecutive(hosts, each);
      const auto sent = [&](Collective collective, size_t bytes) {
        return PlanRun(map, call_of(collective, bytes, map.ranks() / 3)).total_bytes();
      };
      for (const size_t bytes : {size_t{4}, size_t{1'300'004}}) {
        EXPECT_EQ(sent(Collective::all_reduce, bytes), 2 * bytes * (hosts - 1));
        EXPECT_EQ(sent(Collective::broadcast, bytes), bytes * (hosts - 1));
        EXPECT_LE(sent(Collective::reduce, bytes), bytes * hosts);
      }
      for (const Collective collective : {Collective::all_gather, Collective::reduce_scatter})
        EXPECT_EQ(sent(collective, 20'004), size_t{20'004} * map.ranks() * (hosts - 1));
    }
  }
}

TEST(Schedule, LargeCallsWorkWhereverTheRanksAre) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const HostMap map = scattered(90, 3 + static_cast<int>(2 * seed), seed);
    for (const Collective collective :
         {Collective::all_reduce, Collective::reduce, Collective::broadcast, Collective::all_gather,
          Collective::reduce_scatter})
      EXPECT_GT(PlanRun(map, call_of(collective, 70'004, 41)).total_bytes(), 0U);
  }
}

// docs/internals.md has these figures.
TEST(Schedule, MessagesKeepTheirSizeUpTo1024HostsOf8Ranks) {
  constexpr size_t kKiB = 1 << 10;
  constexpr size_t kBytes = 64 << 20;
  const auto cost = [](int hosts, Collective collective) {
    const bool has_blocks = shape_of(collective).uneven();
    const Call call = call_of(collective, kBytes / (has_blocks ? hosts * 8 : 1));
    return PlanRun(consecutive(hosts, 8), call).cost();
  };
  EXPECT_EQ(cost(2, Collective::all_reduce), (Cost{2, 256, kBytes, 1, 256 * kKiB}));
  // The least that a host can send to reduce or to gather: all but its own share.
  const auto least = [](size_t hosts) { return kBytes / hosts * (hosts - 1); };
  constexpr size_t kSlice = 64 * kKiB;
  EXPECT_EQ(cost(8, Collective::all_reduce), (Cost{2, 1792, 2 * least(8), 7, kSlice}));
  EXPECT_EQ(cost(64, Collective::all_reduce), (Cost{6, 2016, 2 * least(64), 11, kSlice}));
  EXPECT_EQ(cost(1024, Collective::all_reduce), (Cost{10, 2046, 2 * least(1024), 17, kSlice}));
  EXPECT_EQ(cost(1024, Collective::reduce_scatter), (Cost{5, 1023, least(1024), 17, kSlice}));
  EXPECT_EQ(cost(1024, Collective::all_gather), (Cost{5, 1023, least(1024), 17, kSlice}));
  EXPECT_EQ(cost(1024, Collective::broadcast), (Cost{6, 2037, 2037 * kSlice, 1016, kSlice}));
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
