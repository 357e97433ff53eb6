// Ranks on other hosts that die, freeze or are cut off.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/conformance.hpp"
#include "support/hosts.hpp"

namespace unisono::test {
namespace {

class HostsFailure : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

void repeat_until_it_fails(Communicator& comm, const Scenario& scenario, Executor executor = {}) {
  const Trial trial(scenario, comm.rank(), comm.size());
  while (true) trial.start(comm, executor);
}

const std::array<Scenario, 3> kBusyWork{
    {{.count = 1}, {.count = 1 << 19}, {.collective = Collective::all_to_all, .count = 100'000}}};

TEST_F(HostsFailure, ADeathInMidCallIsNamedOnEverySurvivor) {
  const Hosts hosts(4);
  for (const int victim : {0, 2, 3}) {
    for (const Scenario& scenario : kBusyWork) {
      hosts.run({0, 1, 2, 2, 3}, [&](Communicator& comm) {
        const std::jthread killer([&] {
          std::this_thread::sleep_for(50ms);
          if (comm.rank() == victim) die();
        });
        EXPECT_FAILS(repeat_until_it_fails(comm, scenario), Code::peer_lost, {victim}, {"died"});
      });
    }
  }
}

TEST_F(HostsFailure, ADeathIsNoticedWhileTheRanksBetweenAreLate) {
  const Hosts hosts(4);
  for (const int waiter : {0, 1}) {
    const Gate noticed;
    hosts.run({0, 0, 1, 2, 3}, [&](Communicator& comm) {
      if (comm.rank() == 4) die();
      if (comm.rank() != waiter) noticed.await();
      EXPECT_FAILS(comm.barrier(), Code::peer_lost, {4});
      noticed.open();
    });
  }
}

TEST_F(HostsFailure, ADeathShowsInHealthEvenIfAForkedChildLives) {
  const Gate noticed;
  Hosts(3).run({0, 1, 1, 2}, [&](Communicator& comm) {
    EXPECT_TRUE(comm.health());
    comm.barrier();
    if (comm.rank() == 3 && fork() == 0) {
      noticed.await(3);
      _exit(0);
    }
    if (comm.rank() == 3) die();
    eventually([&] { return !comm.health(); });
    EXPECT_FAILS(throw Error(comm.health().error.value()), Code::peer_lost, {3});
    noticed.open();
    noticed.await(3);
  });
}

TEST_F(HostsFailure, ARankMayEndAfterItsLastCallThoughPacketsAreLost) {
  const Hosts hosts(3);
  for (const int host : {0, 1, 2}) hosts.drop(host, "numgen random mod 100 < 2");
  for (uint64_t seed = 0; seed < 10; ++seed) {
    hosts.run({0, 1, 1, 2}, [&](Communicator& comm) {
      for (const size_t count : {seed % 2 == 0 ? 3U : 50'000U, seed % 2 == 0 ? 50'000U : 3U})
        check(comm, {.collective = all_collectives()[seed], .count = count, .seed = seed});
      die();
    });
  }
}

// Until rank 0 has ended, its data cannot arrive. The news of its end can.
TEST_F(HostsFailure, DataArrivesAfterItsSenderHasEnded) {
  for (const bool is_send : {false, true}) {
    Hosts hosts(2);
    const Gate ended;
    const Child mender([&] {
      ended.await();
      hosts.shell(1, "sleep 0.2; nft flush ruleset");
    });
    hosts.over("tcp").run({0, 1}, [&](Communicator& comm) {
      std::vector<int> values(1000, comm.rank());
      const auto pass = [&] {
        if (!is_send) return void(comm.broadcast(values, 0));
        comm.rank() == 0 ? void(comm.send(values, 1)) : void(comm.recv(values, 0));
      };
      pass();
      comm.barrier();
      std::ranges::fill(values, comm.rank() + 7);
      if (comm.rank() == 0) hosts.drop(1, "ip length > 500");
      pass();
      if (comm.rank() == 0) ended.open(), die();
      EXPECT_THAT(values, testing::Each(7));
    });
  }
}

TEST_F(HostsFailure, AReplyThatNobodyReceivesCostsNoDataOfARankThatLeaves) {
  Hosts hosts(2);
  const Gate sent;
  hosts.over("tcp").run({0, 1}, [&](Communicator& comm) {
    std::vector<int> values(1000, comm.rank());
    comm.rank() == 0 ? comm.send(values, 1) : comm.recv(values, 0);
    comm.barrier();
    if (comm.rank() == 0) {
      std::this_thread::sleep_for(50ms);
      hosts.drop(1);
      std::ranges::fill(values, 7);
      comm.send(values, 1);
      return sent.open();
    }
    sent.await();
    std::this_thread::sleep_for(50ms);
    comm.send(values, 0);
    hosts.shell(1, "nft flush ruleset");
    comm.recv(values, 0);
    EXPECT_THAT(values, testing::Each(7));
  });
}

TEST_F(HostsFailure, AFrozenRankIsNamedOnEveryOther) {
  const Hosts hosts(3);
  for (const auto& [victim, work] : {std::pair{2, 0}, {3, 1}, {4, 1}, {2, 2}}) {
    const Shared<std::atomic<pid_t>> frozen;
    const StartingLine noticed;
    hosts.run({0, 0, 1, 1, 2}, [&](Communicator& comm) {
      const std::jthread freezer([&] {
        std::this_thread::sleep_for(50ms);
        if (comm.rank() == victim) kill(*frozen = getpid(), SIGSTOP);
      });
      EXPECT_FAILS(repeat_until_it_fails(comm, kBusyWork.at(work), with_timeout(1500ms)),
                   Code::timeout, {victim});
      noticed.await(4);
      if (comm.rank() == 0) kill_child(*frozen);
    });
  }
}

TEST_F(HostsFailure, EachSideOfACutNamesTheOther) {
  for (const Scenario& scenario : kBusyWork) {
    const Hosts hosts(3);
    const StartingLine line;
    hosts.run({0, 0, 1, 2, 2}, [&](Communicator& comm) {
      check(comm, scenario);
      comm.barrier();
      line.await(5);
      if (comm.rank() == 3)
        hosts.drop(2), hosts.drop(0, "ip saddr 10.0.0.3"), hosts.drop(1, "ip saddr 10.0.0.3");
      const std::vector<int> others = comm.rank() < 3 ? std::vector{3, 4} : std::vector{0, 1, 2};
      EXPECT_FAILS(repeat_until_it_fails(comm, scenario, with_timeout(2s)), Code::timeout, others);
    });
  }
}

TEST_F(HostsFailure, ASendToADeadRankFails) {
  const Shared<std::atomic<pid_t>> victim;
  Hosts(2).run({0, 1}, [&](Communicator& comm) {
    const std::array value{1};
    if (comm.rank() == 1) *victim = getpid(), pause();
    eventually([&] { return *victim != 0; });
    kill_child(*victim);
    std::this_thread::sleep_for(30ms);
    EXPECT_FAILS(comm.send(value, 1), Code::peer_lost, {1});
  });
}

// The ranks end so soon that some leave while others are still connecting to them.
TEST_F(HostsFailure, RanksLeaveCleanlyAfterAnAbortOrNone) {
  const Hosts hosts(3);
  for (int attempt = 0; attempt < 8; ++attempt) {
    hosts.run({0, 0, 0, 1, 1, 1, 2, 2, 2}, [&](Communicator& comm) {
      std::array value{comm.rank()};
      if (attempt % 2 == 0) {
        if (comm.rank() == 4) comm.abort();
        EXPECT_FAILS(comm.barrier(), Code::aborted, {4});
        return;
      }
      comm.send(value, (comm.rank() + 3) % 9);
      EXPECT_EQ(comm.recv(value, any_source).source(), (comm.rank() + 6) % 9);
    });
  }
}

// Options::interrupted runs whenever a rank waits, so it serves to slow down each host's first
// rank.
TEST_F(HostsFailure, ARankThatFailsTheGroupAtOnceCostsNoSlowerOneItsPlace) {
  const Hosts hosts(2);
  for (int attempt = 0; attempt < 8; ++attempt) {
    const int slow = attempt % 2 * 2;
    const bool times_out = attempt >= 4;
    const Folder folder;
    hosts.run_ranks({0, 0, 1, 1}, [&](int rank) {
      Options options = test_options();
      options.interrupted = [&] {
        if (rank % 2 == 0) std::this_thread::sleep_for(rank == slow ? 100ms : 10ms);
        return false;
      };
      Communicator comm = connect(file_store(folder.path), rank, 4, options);
      if (times_out && rank % 2 == 1) {
        EXPECT_THROW(comm.barrier(with_timeout(1ms)), Error);
      }
      Communicator next = comm.shrink(test_options());
      EXPECT_EQ(next.size(), 4);
      expect_usable(next);
    });
  }
}

// Options::interrupted runs whenever a rank waits, so it serves to slow rank 1 down.
TEST_F(HostsFailure, RankZeroMayEndBeforeASlowRankHasConnected) {
  const Folder folder;
  Hosts(2).run_ranks({0, 1}, [&](int rank) {
    Options options = test_options();
    options.interrupted = [&] { return std::this_thread::sleep_for(rank * 100ms), false; };
    Communicator comm = connect(file_store(folder.path), rank, 2, options);
    if (rank == 0) die();
    EXPECT_FAILS(comm.barrier(), Code::peer_lost, {0});
  });
}

TEST_F(HostsFailure, ASecondClaimToARankFromAnotherHostIsAMismatch) {
  const Folder folder;
  Hosts(2).run_ranks({0, 0, 1}, [&](int process) {
    EXPECT_FAILS(connect(file_store(folder.path), std::min(process, 1), 3, test_options()),
                 Code::mismatch, {1}, {"twice"});
  });
}

TEST_F(HostsFailure, InSetUpADeathIsNamedAndAPauseIsNot) {
  const Hosts hosts(3);
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const Folder folder;
    const Shared<std::atomic<pid_t>> victim;
    hosts.run_ranks({0, 1, 2}, [&](int rank) {
      if (rank == (signal == SIGKILL ? 1 : 0)) *victim = getpid();
      const auto join = [&] { return connect(file_store(folder.path), rank, 3, test_options()); };
      if (rank == 2) {
        std::this_thread::sleep_for(1s);
        if (signal == SIGKILL) return kill_child(*victim);
        kill(*victim, SIGSTOP);
        std::this_thread::sleep_for(3500ms);
        kill(*victim, SIGCONT);
      }
      if (signal == SIGSTOP) return void(join().barrier());
      EXPECT_FAILS(join(), Code::peer_lost, {1});
    });
  }
}

TEST_F(HostsFailure, ATransferNeedsOnlyItsOwnPeer) {
  const Gate received;
  Hosts(3).run({0, 1, 1, 2}, [&](Communicator& comm) {
    std::vector<int> values(100'000, comm.rank());
    if (comm.rank() == 1) die();
    if (comm.rank() == 2) comm.send(values, 0);
    if (comm.rank() != 0) return received.await();
    eventually([&] { return !comm.health(); });
    comm.recv(values, 2);
    EXPECT_THAT(values, testing::Each(2));
    received.open();
    EXPECT_FAILS(comm.recv(values, any_source), Code::peer_lost, {1});
  });
}

}  // namespace
}  // namespace unisono::test
