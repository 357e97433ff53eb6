// Ranks on other hosts that die, freeze or are cut off.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/conformance.hpp"
#include "support/hosts.hpp"

namespace unisono::test {
namespace {

class FarFailure : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

void repeat_until_it_fails(Communicator& comm, const Scenario& scenario, Executor executor = {}) {
  const Trial trial(scenario, comm.rank(), comm.size());
  while (true) trial.start(comm, executor);
}

const std::array<Scenario, 3> kBusyWork{
    {{.count = 1}, {.count = 1 << 19}, {.collective = Collective::all_to_all, .count = 100'000}}};

TEST_F(FarFailure, ADeathInMidCallIsNamedOnEverySurvivor) {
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

TEST_F(FarFailure, ADeathIsNoticedWhileTheRanksBetweenAreLate) {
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

TEST_F(FarFailure, ADeathShowsInHealthEvenIfAForkedChildLives) {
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

TEST_F(FarFailure, ARankMayEndAfterItsLastCallThoughPacketsAreLost) {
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

TEST_F(FarFailure, AFrozenRankIsNamedOnEveryOther) {
  const Hosts hosts(3);
  for (const auto& [victim, work] : {std::pair{2, 0}, {3, 1}, {4, 1}, {2, 2}}) {
    const Shared<std::atomic<pid_t>> frozen;
    const Gate noticed;
    hosts.run({0, 0, 1, 1, 2}, [&, victim = victim, work = work](Communicator& comm) {
      const std::jthread freezer([&] {
        std::this_thread::sleep_for(50ms);
        if (comm.rank() == victim) kill(*frozen = getpid(), SIGSTOP);
      });
      EXPECT_FAILS(repeat_until_it_fails(comm, kBusyWork.at(work), with_timeout(1500ms)),
                   Code::timeout, {victim});
      noticed.open();
      noticed.await(4);
      if (comm.rank() == 0) kill(*frozen, SIGKILL);
    });
  }
}

TEST_F(FarFailure, EachSideOfACutNamesTheOther) {
  for (const Scenario& scenario : kBusyWork) {
    const Hosts hosts(3);
    hosts.run({0, 0, 1, 2, 2}, [&](Communicator& comm) {
      check(comm, scenario);
      comm.barrier();
      std::this_thread::sleep_for(100ms);
      if (comm.rank() == 3)
        hosts.drop(2), hosts.drop(0, "ip saddr 10.0.0.3"), hosts.drop(1, "ip saddr 10.0.0.3");
      const std::vector<int> others = comm.rank() < 3 ? std::vector{3, 4} : std::vector{0, 1, 2};
      EXPECT_FAILS(repeat_until_it_fails(comm, scenario, with_timeout(2s)), Code::timeout, others);
    });
  }
}

TEST_F(FarFailure, ATransferNeedsOnlyItsOwnPeer) {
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
