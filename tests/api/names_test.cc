// Groups' names, ranks' numbers in the job, and each rank's totals.
#include <array>
#include <thread>

#include "core/errors.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

UNISONO_IN_EVERY_PLACEMENT(Names);

TEST_P(Names, AndJobRanksFollowSplitsAndShrinks) {
  Options options = test_options();
  options.name = "world";
  const Gate compared;
  run(
      4,
      [&](Communicator& world) {
        Communicator half = world.split(world.rank() / 2, -world.rank());
        const std::string name = "world/split " + std::to_string(world.rank() / 2);
        EXPECT_EQ(half.name(), name);
        EXPECT_EQ(half.split(5).name(), name + "/split 5");
        EXPECT_EQ(half.split(0, 0, {.name = "tp"}).name(), "tp");
        EXPECT_EQ(half.split(0).job_rank(), world.rank());
        if (world.rank() < 2) return;
        std::vector<int> values(half.rank() + 1);
        EXPECT_FAILS(half.all_reduce(values), Code::mismatch, {1},
                     {"[group 'world/split 1': in the job, rank 1 is 2]"});
        compared.open();
        compared.await(2);
        if (half.rank() == 0) return void(half = {});
        EXPECT_FAILS(half.barrier(), Code::peer_lost, {0},
                     {"in the job, rank 0 is 3, rank 1 is 2]"});
        const Communicator alone = half.shrink();
        EXPECT_EQ(std::pair(alone.name(), alone.job_rank()), std::pair(name, 2));
      },
      options);
}

TEST(Name, AndJobRanksEndAMessageOnlyIfTheySaySomething) {
  const auto message_with = [](Options options) {
    options.timeout = 10ms;
    return std::string(
        internal::caught([&] { in_process(2, options)[0].barrier(); }).value().what());
  };
  EXPECT_THAT(message_with({}), testing::EndsWith("raise the time-out"));
  EXPECT_THAT(message_with({.name = "a\n{}"}), testing::EndsWith("time-out [group 'a\\x0a{}']"));
  EXPECT_THAT(message_with({.job_ranks = {0, 6}}),
              testing::EndsWith("[group with no name: in the job, rank 0 is 0, rank 1 is 6]"));
  EXPECT_THAT(message_with({.job_ranks = {1}}), testing::HasSubstr("1 numbers for 2 ranks"));
  EXPECT_THAT(message_with({.job_ranks = {1, 1}}), testing::HasSubstr("has 1 twice"));
  EXPECT_THAT(message_with({.job_ranks = {1, -1}}), testing::HasSubstr("negative"));
}

UNISONO_IN_EVERY_PLACEMENT(Totals);

TEST_P(Totals, CountCallsBytesAndWhoWasLast) {
  constexpr int kSteps = 10;
  const Gate arrived;
  run(3, [&](Communicator& comm) {
    const Statistics before = comm.statistics();
    std::array<int, 6> values{};
    for (int step = 1; step <= kSteps; ++step) {
      if (comm.rank() == 1) {
        arrived.await(2 * step);
        std::this_thread::sleep_for(30ms);
      } else {
        arrived.open();
      }
      step % 2 == 0 ? comm.all_reduce({values.data(), 2})
                    : comm.all_gather(Buffer(values).slice(2UL * comm.rank(), 2), values);
    }
    if (comm.rank() == 0) comm.send(values, 2);
    if (comm.rank() == 2) comm.recv(values, 0, async).wait();

    const Statistics after = comm.statistics();
    const uint64_t transfers = comm.rank() != 1 ? 1 : 0;
    EXPECT_EQ(after.calls - before.calls, kSteps);
    EXPECT_EQ(after.transfers, transfers);
    EXPECT_EQ(after.bytes - before.bytes, (kSteps / 2 * (8 + 24)) + (transfers * 24));
    EXPECT_EQ(after.last_arrivals - before.last_arrivals > kSteps / 2, comm.rank() == 1);
    EXPECT_TRUE(comm.rank() == 1 || after.waited > before.waited);
    EXPECT_LE(after.waited, after.elapsed);
  });
}

TEST(Total, OfWaitingLeavesOutAReceiveThatNobodyWaitsFor) {
  auto group = in_process(2, test_options());
  std::array value{0};
  const Future standing = group[0].recv(value, 1, async.with_timeout(no_timeout));
  std::this_thread::sleep_for(20ms);
  group[1].send(std::span<const int>(std::array{1}), 0);
  eventually([&] { return standing.ready(); });
  EXPECT_EQ(group[0].statistics().waited, 0ns);
}

}  // namespace
}  // namespace unisono::test
