// Lists that a user can make long. None of these tests reads a clock: at these lengths, a cost that
// grew with the square would pass the test's time limit. bench/lists.cc measures them.
#include <fstream>
#include <numeric>

#include "support/group.hpp"
#include "support/trial.hpp"
#include "support/usage.hpp"

namespace unisono::test {
namespace {

UNISONO_IN_PLACEMENTS(LongLists, Placement::hosts);

TEST_P(LongLists, OfPendingTransfersAreMatchedInAnyOrder) {
  const int count = kIsSanitized ? 2000 : GetParam() == Placement::hosts ? 10'000 : 100'000;
  for (const int early : {0, 1}) {
    run(2, [&](Communicator& comm) {
      std::vector<int> values(count);
      std::vector<Future> futures;
      if (comm.rank() == 0) std::iota(values.begin(), values.end(), 0);
      if (comm.rank() != early) comm.barrier();
      for (int index = 0; index < count; ++index) {
        const int last = count - 1 - index;
        futures.push_back(
            comm.rank() == 0
                ? comm.send({&values[index], 1}, 1, index, async)
                : comm.recv({&values[last], 1}, last % 2 == 0 ? 0 : any_source, last, async));
      }
      if (comm.rank() == early) comm.barrier();
      for (const Future& future : futures) future.wait();
      for (int index = 0; index < count; ++index) ASSERT_EQ(values[index], index);
      comm.barrier();
    });
  }
}

TEST(LongList, OfReceivesIsMatchedOldestFirstWhateverTheirSources) {
  auto group = in_process(2, test_options());
  std::vector<int> got(6);
  std::vector<Transfer> receives;
  receives.reserve(got.size());
  for (size_t index = 0; index < got.size(); ++index)
    receives.push_back(Transfer::recv({&got[index], 1}, index % 3 == 1 ? any_source : 0));
  const Future all = group[1].group(receives, async);
  for (const int value : {0, 1, 2, 3, 4, 5}) group[0].send({&value, 1}, 1);
  all.wait();
  EXPECT_THAT(got, testing::ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST(LongList, OfTransfersBehindAStandingReceiveHoldsNoMemory) {
  auto group = in_process(1, test_options());
  std::array<int, 1> stop{};
  std::array<int, 1> value{};
  const Future standing = group[0].recv(stop, 0, 1, async.with_timeout(no_timeout));
  const Usage before = Usage::now();
  for (int i = 0; i < (kIsSanitized ? 100 : 50'000); ++i) {
    group[0].send(stop, 0, async);
    group[0].recv(value, 0);
  }
  EXPECT_TRUE(kIsSanitized || Usage::now().resident_bytes - before.resident_bytes < 2 << 20);
  group[0].send(value, 0, 1);
  standing.wait();
}

long page_table_kibibytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  long kibibytes = 0;
  while (status >> word && word != "VmPTE:") continue;
  status >> kibibytes;
  return kibibytes;
}

TEST(LargeTeam, SmallCallsNeedNoPageTableForEachPeer) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer has page tables of its own";
  constexpr int kRanks = 96;
  run_group(Placement::processes, kRanks, [&](Communicator& comm) {
    std::vector<int> in(size_t{16} * kRanks);
    std::vector<int> out(in.size());
    const long before = page_table_kibibytes();
    comm.all_to_all({in.data(), kRanks}, {out.data(), kRanks});
    comm.all_gather({in.data(), 16}, out);
    comm.all_reduce(out);
    EXPECT_LT(page_table_kibibytes() - before, kRanks);
    EXPECT_GT(before, 0);
  });
}

TEST(LargeTeam, GivesRightResultsOnBothSidesOfTheSmallStage) {
  for (const Algorithm algorithm : {Algorithm::one_shot, Algorithm::two_shot}) {
    Options options = test_options();
    options.algorithm = algorithm;
    run_group(
        Placement::threads, 17,
        [&](Communicator& comm) {
          for (const Collective collective : all_collectives()) {
            if (algorithm == Algorithm::two_shot && !shape_of(collective).reduces) continue;
            for (const size_t count : {1, 128, 129, 4096, 4097})
              check(comm, {.collective = collective, .count = count});
          }
        },
        options);
  }
}

TEST(LargeTeam, RanksMayDifferOnWhichStageTheyUse) {
  constexpr int kRanks = 17;
  const auto count = [](int from, int to) { return from % 3 == 0 && to % 3 == 0 ? 9000U : 2U; };
  Options options = test_options();
  options.algorithm = Algorithm::one_shot;
  run_group(
      Placement::threads, kRanks,
      [&](Communicator& comm) {
        std::vector<std::vector<int>> in;
        std::vector<std::vector<int>> out;
        for (int peer = 0; peer < kRanks; ++peer) {
          in.emplace_back(count(comm.rank(), peer), (100 * comm.rank()) + peer);
          out.emplace_back(count(peer, comm.rank()));
        }
        for (int repeat = 0; repeat < 3; ++repeat) comm.all_to_all(in, out);
        for (int peer = 0; peer < kRanks; ++peer)
          EXPECT_THAT(out[peer], testing::Each((100 * peer) + comm.rank()));
      },
      options);
}

}  // namespace
}  // namespace unisono::test
