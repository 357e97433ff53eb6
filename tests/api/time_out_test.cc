// What a time-out measures, calls that have none, and ranks that leave with calls pending.
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "support/folder.hpp"
#include "support/group.hpp"
#include "support/hosts.hpp"

namespace unisono::test {
namespace {

UNISONO_IN_EVERY_PLACEMENT(TimeOuts);

// Rank 0 runs `body` at once, and rank 1 only after the whole job has been suspended for longer
// than the time-out, and resumed.
void suspend_while_rank_0_waits(bool across_hosts, bool connects_first,
                                const std::function<void(Communicator&)>& body) {
  const Folder folder;
  const std::optional<Hosts> hosts = across_hosts ? std::optional<Hosts>(2) : std::nullopt;
  const Gate started;
  const Gate resumed;
  std::vector<Child> ranks;
  for (const int rank : {0, 1}) {
    ranks.emplace_back([&] {
      if (hosts) hosts->enter(rank);
      Communicator comm;
      const auto join = [&](auto timeout) {
        comm = connect(file_store(folder.path), rank, 2, {.timeout = timeout});
      };
      if (connects_first) join(60'000ms);
      started.open();
      if (rank == 1) resumed.await(), std::this_thread::sleep_for(50ms);
      if (!connects_first) join(1000ms);
      body(comm);
    });
  }
  started.await(2);
  std::this_thread::sleep_for(50ms);
  for (const Child& rank : ranks) kill(rank.pid(), SIGSTOP);
  std::this_thread::sleep_for(1200ms);
  for (const Child& rank : ranks) kill(rank.pid(), SIGCONT);
  resumed.open();
}

void wait_in_every_way(Communicator& comm) {
  std::array value{comm.rank()};
  const Executor brief = async.with_timeout(1s);
  const Future transfer =
      comm.rank() == 0 ? comm.recv(value, 1, brief) : comm.send(value, 0, brief);
  const Future barrier = comm.barrier(brief);
  transfer.wait_for(1s);
  barrier.wait();
  EXPECT_EQ(value[0], 1);
}

TEST(Suspension, FailsNoCall) { suspend_while_rank_0_waits(false, true, wait_in_every_way); }

TEST(Suspension, FailsNoCallAcrossHosts) {
  REQUIRE_HOSTS();
  suspend_while_rank_0_waits(true, true, wait_in_every_way);
}

TEST(Suspension, FailsNoConnect) { suspend_while_rank_0_waits(false, false, expect_usable); }

TEST(Suspension, LeavesNobodyOutOfAShrink) {
  suspend_while_rank_0_waits(
      false, true, [](Communicator& comm) { EXPECT_EQ(comm.shrink({.timeout = 1s}).size(), 2); });
}

TEST(Suspension, IsToldFromAWaiterThatIsAlwaysSlow) {
  internal::WaitDeadline deadline(1h);
  for (int gap = 0; gap < 3; ++gap) {
    std::this_thread::sleep_for(300ms);
    EXPECT_FALSE(deadline.has_expired());
    EXPECT_EQ(deadline.waited() == 200ms, gap == 0);
  }
  EXPECT_GE(deadline.waited(), 800ms);
}

TEST_P(TimeOuts, AWaitNamesTheLateRankAndLeavesTheCallPending) {
  const Gate timed_out;
  const Gate arrived;
  run(3, [&](Communicator& comm) {
    std::array value{1};
    std::array message{comm.rank()};
    if (comm.rank() == 1) timed_out.await();
    const Future sum = comm.all_reduce(value, async);
    arrived.open();
    if (comm.rank() == 0) {
      const Future receive = comm.recv(message, 1, async);
      arrived.await(2);
      eventually([&] { return comm.late_ranks() == std::vector{1}; });
      EXPECT_FAILS(sum.wait_for(20ms), Code::timeout, {1},
                   {"all_reduce: rank 0 waited", "pending"});
      EXPECT_FAILS(receive.wait_for(0ms), Code::timeout, {1}, {"recv"});
      EXPECT_FAILS(receive.wait_for(-1ms), Code::invalid_argument, {});
      EXPECT_FALSE(sum.ready());
      timed_out.open();
      receive.wait_for(1min);
      EXPECT_EQ(message[0], 1);
    }
    if (comm.rank() == 1) comm.send(message, 0);
    sum.wait_for(no_timeout);
    EXPECT_EQ(value[0], 3);
    comm.barrier();
  });
}

TEST_P(TimeOuts, NameTheWaiterByItsRankInTheCommunicator) {
  const Gate given_up;
  run(4, [&](Communicator& comm) {
    if (comm.rank() == 1) given_up.await();
    EXPECT_FAILS(comm.barrier(with_timeout(comm.rank() == 3 ? 500ms : 1min)), Code::timeout, {1},
                 {"rank 3 waited"});
    given_up.open();
  });
}

TEST(TimeOut, OfACallHoldsDuringALongerWait) {
  auto group = in_process(2, test_options());
  const Future future = group[0].barrier(async.with_timeout(30ms));
  EXPECT_FAILS(future.wait_for(1min), Code::timeout, {1}, {"barrier #1"});
  EXPECT_TRUE(future.ready());
}

TEST(TimeOut, IsPutOffWhileKeepWaitingIsTrue) {
  std::atomic<int> polls{0};
  Options options{.timeout = 10ms};
  options.keep_waiting = [&] { return ++polls < 20; };
  auto group = in_process(2, options);
  EXPECT_FAILS(group[0].barrier(), Code::timeout, {1});
  EXPECT_EQ(polls, 20);
}

TEST(TimeOut, NoneGivesNoWarningUntilSomebodyWaits) {
  auto group = in_process(2, {.timeout = 20ms, .warn_after = 1ms});
  std::array stop{0};
  testing::internal::CaptureStderr();
  const Future standing = group[0].recv(stop, 1, async.with_timeout(no_timeout));
  std::this_thread::sleep_for(150ms);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  testing::internal::CaptureStderr();
  EXPECT_FAILS(standing.wait_for(100ms), Code::timeout, {1});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("for rank 1"));
  const std::array seven{7};
  group[1].send(seven, 0);
  standing.wait();
  EXPECT_EQ(stop[0], 7);
}

TEST_P(TimeOuts, AStandingReceiveWhoseSourceHasLeftFailsAlone) {
  run(3, [](Communicator& comm) {
    std::array value{5};
    Future standing;
    if (comm.rank() == 1) standing = comm.recv(value, 0, async.with_timeout(no_timeout));
    comm.barrier();
    if (comm.rank() == 1) {
      EXPECT_FAILS(standing.wait(), Code::peer_lost, {0});
      comm.send(value, 2);
    }
    if (comm.rank() == 2) comm.recv(value, 1);
  });
}

TEST_P(TimeOuts, ARankThatLeavesWithAReceivePendingIsSoonLost) {
  for (const bool peer_receives : {false, true}) {
    run(2, [&](Communicator& comm) {
      std::array value{0};
      if (comm.rank() == 0) {
        const Future never = comm.recv(value, 1, async);
        comm = {};
        EXPECT_FAILS(never.wait(), Code::peer_lost, {0});
        return;
      }
      EXPECT_FAILS(peer_receives ? comm.recv(value, 0) : comm.barrier(), Code::peer_lost, {0},
                   {"rank 0 dropped its communicator"});
    });
  }
}

TEST_P(TimeOuts, ARankThatIsLeavingStillReceives) {
  run(2, [](Communicator& comm) {
    std::vector<int> values(100'000, comm.rank());
    if (comm.rank() == 0) {
      comm.recv(values, 1, async);
      comm = {};
      EXPECT_THAT(values, testing::Each(1));
      return;
    }
    std::array other{0};
    EXPECT_FAILS(comm.recv(other, 0, 9, async.with_timeout(no_timeout)).wait(), Code::peer_lost,
                 {0});
    comm.send(values, 0);
  });
}

TEST_P(TimeOuts, StandingReceivesThatAreLeftOverFailNobody) {
  const Gate gone;
  run(4, [&](Communicator& comm) {
    std::array stop{0};
    std::array value{0};
    const Executor standing = async.with_timeout(no_timeout);
    comm.barrier();
    if (comm.rank() < 2) {
      std::optional<Code> ending;
      comm.recv(stop, any_source, standing).on_done([&](const Error* error) {
        ending = error->code();
      });
      comm = {};
      EXPECT_EQ(ending, Code::aborted);
      return gone.open();
    }
    comm.recv(stop, 0, standing);
    gone.await(2);
    std::this_thread::sleep_for(300ms);
    comm.group({Transfer::send({value.data(), 0}, 5 - comm.rank()),
                Transfer::recv({value.data(), 0}, 5 - comm.rank())});
    comm = {};
  });
}

TEST(TimeOut, OfAWaitNamesOnlyTheRanksThatHaveNotDelivered) {
  auto group = in_process(3, test_options());
  std::array<std::array<int, 1>, 3> values{};
  const Future both =
      group[0].group({Transfer::recv(values[1], 1), Transfer::recv(values[2], 2)}, async);
  group[1].send(values[0], 0);
  eventually(
      [&] { return internal::caught([&] { both.wait_for(1ms); }).value().ranks().size() == 1; });
  EXPECT_FAILS(both.wait_for(0ms), Code::timeout, {2});
  group[2].send(values[0], 0);
  both.wait();
}

TEST(Exit, DoesNotWaitForAReceiveAndFailsNobody) {
  const CliqueId id = CliqueId::create();
  Child leaver([&] {
    static Communicator comm = connect(id, 0, 2, {.timeout = 1h});
    static std::array<int, 1> never;
    comm.recv(never, 1, async);
    std::exit(0);
  });
  Communicator comm = connect(id, 1, 2, test_options());
  eventually([&] { return leaver.has_ended(); });
  leaver.kill();
  EXPECT_TRUE(comm.health());
  EXPECT_FAILS(comm.barrier(), Code::peer_lost, {0});
}

TEST_P(TimeOuts, AnAbortMayGiveItsCause) {
  run(2, [](Communicator& comm) {
    if (comm.rank() == 0) comm.abort({Code::out_of_memory, "no room for the batch", {0}});
    EXPECT_FAILS(comm.barrier(), Code::out_of_memory, {0}, {"no room for the batch"});
  });
}

}  // namespace
}  // namespace unisono::test
