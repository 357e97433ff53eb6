// Ranks that die, leave, never arrive or abort, and how the library treats its process.
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "support/group.hpp"
#include "support/served_store.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

using enum Code;

UNISONO_IN_EVERY_PLACEMENT(Failure);

void reduce_until_it_fails(Communicator& comm, size_t count) {
  // Freed as the error propagates, so that a sanitizer catches any peer that still accesses it.
  std::vector<float> values(count);
  while (true) comm.all_reduce(values);
}

TEST(Death, InMidCallIsNamedOnEverySurvivor) {
  for (const int victim : {0, 1, 2}) {
    for (const size_t count : {1, 1 << 20}) {
      run_group(Placement::processes, 3, [&](Communicator& comm) {
        std::jthread killer;
        if (comm.rank() == victim) {
          killer = std::jthread([] {
            std::this_thread::sleep_for(30ms);
            die();
          });
        }
        EXPECT_FAILS(reduce_until_it_fails(comm, count), peer_lost, {victim}, {"died"});
        EXPECT_FAILS(comm.barrier(), peer_lost, {victim});
        EXPECT_FAILS(throw Error(comm.health().error.value()), peer_lost, {victim});
      });
    }
  }
}

TEST(Death, IsNoticedWhileAnotherRankIsLate) {
  const Gate noticed;
  run_group(Placement::processes, 3, [&](Communicator& comm) {
    if (comm.rank() == 1) {
      const Future pending = comm.barrier(async);
      std::this_thread::sleep_for(20ms);
      die();
    }
    if (comm.rank() == 2) noticed.await();
    EXPECT_FAILS(comm.barrier(), peer_lost, {1});
    noticed.open();
  });
}

TEST(Death, ShowsInHealthWithoutACall) {
  const Gate checked;
  run_group(Placement::processes, 2, [&](Communicator& comm) {
    if (comm.rank() == 1) {
      checked.await();
      die();
    }
    EXPECT_TRUE(comm.health());
    checked.open();
    eventually([&] { return !comm.health(); });
    EXPECT_FAILS(throw Error(comm.health().error.value()), peer_lost, {1});
  });
}

TEST(Death, AfterTheLastCallHarmsNobody) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    run_group(Placement::processes, 4, [&](Communicator& comm) {
      check(comm, {.collective = attempt % 2 == 0 ? Collective::all_reduce : Collective::broadcast,
                   .count = 100'000});
      die();
    });
  }
}

TEST(Death, AStoppedRankIsLateNotLost) {
  const CliqueId id = CliqueId::create();
  Child frozen([&] {
    const Communicator comm = connect(id, 1, 2, test_options());
    raise(SIGSTOP);
  });
  Communicator comm = connect(id, 0, 2, test_options());
  EXPECT_FAILS(comm.barrier(with_timeout(200ms)), timeout, {1});
  frozen.kill();
}

TEST_P(Failure, ADroppedCommunicatorIsLost) {
  run(3, [](Communicator& comm) {
    comm.barrier();
    if (comm.rank() == 1) return;
    EXPECT_FAILS(comm.barrier(), peer_lost, {1}, {"barrier #2: rank 1 dropped its communicator"});
  });
}

TEST_P(Failure, AnAbsentRankIsNamedInEveryCollective) {
  for (const Collective collective : all_collectives()) {
    const Gate given_up;
    run(2, [&](Communicator& comm) {
      const Trial trial({.collective = collective, .count = 3000}, comm.rank(), 2);
      comm.barrier();
      if (comm.rank() == 1) given_up.await();
      EXPECT_FAILS(trial.start(comm, with_timeout(100ms)), timeout, {1},
                   {std::string(shape_of(collective).name) + " #2",
                    "rank 1's last collective was barrier #1"});
      given_up.open();
      trial.verify_untouched();
    });
  }
}

TEST(Waiting, NamesEveryAbsentRank) {
  auto group = in_process(4, test_options());
  const Future patient = group[2].barrier(async);
  eventually([&] { return group[2].last_algorithm() != Algorithm::automatic; });
  EXPECT_FAILS(group[0].barrier(with_timeout(300ms)), timeout, {1, 3}, {"for ranks 1 and 3"});
  EXPECT_FAILS(patient.wait(), timeout, {1, 3});
}

TEST_P(Failure, ALongerTimeOutSucceeds) {
  run(2, [](Communicator& comm) {
    if (comm.rank() == 1) std::this_thread::sleep_for(300ms);
    check(comm, {.count = 5}, with_timeout(std::chrono::milliseconds::max()));
  });
}

TEST(Waiting, WarnsOnce) {
  Options options = test_options();
  options.warn_after = 20ms;
  auto group = in_process(2, options);
  testing::internal::CaptureStderr();
  EXPECT_FAILS(group[0].barrier(with_timeout(500ms)), timeout, {1},
               {"had made no collective call"});
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::MatchesRegex(
                  "unisono: warning: barrier #1: rank 0 waited [^\n]* for rank 1[^\n]*\n"));
}

// This counts processor time, which a busy machine does not lengthen.
TEST(Waiting, LeavesTheCoreIdle) {
  run_group(Placement::processes, 3, [](Communicator& comm) {
    std::array<int, 1> value{};
    comm.barrier();
    const std::clock_t start = std::clock();
    if (comm.rank() == 0) {
      std::this_thread::sleep_for(3s);
      comm.send(value, 1);
    }
    if (comm.rank() == 1) comm.recv(value, 0);
    comm.barrier();
    EXPECT_LT(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC, 0.02 * 3);
  });
}

TEST_P(Failure, AbortReachesAllFromAnyThread) {
  for (const size_t count : {1, 3 << 20}) {
    run(3, [&](Communicator& comm) {
      std::jthread other;
      if (comm.rank() == 2) {
        other = std::jthread([&] {
          std::this_thread::sleep_for(30ms);
          comm.abort();
        });
      }
      EXPECT_FAILS(reduce_until_it_fails(comm, count), aborted, {2}, {"rank 2 called abort()"});
      std::array<int, 1> value{};
      EXPECT_FAILS(comm.send(value, 0), aborted, {2});
      EXPECT_FAILS(comm.split(0), aborted, {2});
      EXPECT_FAILS(comm.barrier(async).wait(), aborted, {2});
    });
  }
}

TEST_P(Failure, AllReportTheFirstOfSeveral) {
  const Shared<std::atomic<int>> culprit;
  const StartingLine connected;
  run(4, [&](Communicator& comm) {
    connected.await(4);
    comm.abort();
    const int named = comm.health().error.value().ranks()[0] + 1;
    const int earlier = culprit->exchange(named);
    EXPECT_TRUE(earlier == 0 || earlier == named);
  });
}

TEST(Interruption, EndsEveryKindOfWait) {
  std::array<int, 1> value{};
  const std::vector<std::function<void(Communicator&)>> waits = {
      [&](Communicator& comm) { comm.barrier(); },
      [&](Communicator& comm) { comm.recv(value, 1); },
      [&](Communicator& comm) { comm.barrier(async).wait(); },
      [&](Communicator& comm) { comm.recv(value, 1, async).wait(); },
      [&](Communicator& comm) { comm.barrier(async), comm.barrier(); },
      [&](Communicator& comm) { comm.split(0); }};
  for (const auto& wait : waits) {
    // As in Python, only the user's own thread hears of the signal.
    Options options = test_options();
    options.interrupted = [user = std::this_thread::get_id()] {
      return std::this_thread::get_id() == user;
    };
    auto group = in_process(2, options);
    EXPECT_FAILS(wait(group[0]), aborted, {0}, {"interrupted"});
    EXPECT_FAILS(group[1].barrier(), aborted, {0});
  }
}

TEST(Signals, DoNotDisturbSetUpOrCalls) {
  const ServedStore server;
  std::vector<Child> children;
  for (const int rank : {0, 1, 2}) {
    children.emplace_back([&] {
      struct sigaction action{};
      action.sa_handler = [](int) {};
      sigaction(SIGALRM, &action, nullptr);
      const itimerval often{{0, 300}, {0, 300}};
      setitimer(ITIMER_REAL, &often, nullptr);
      std::this_thread::sleep_for((2 - rank) * 30ms);
      Communicator comm = connect(server.open(), rank, 3, test_options());
      for (uint64_t seed = 0; seed < 30; ++seed) {
        std::this_thread::sleep_for(rank * 1ms);
        check(comm, Scenario::random(seed, 1 << 18));
      }
      Communicator half = comm.split(rank % 2);
      expect_usable(half);
    });
  }
}

TEST(Fork, AChildThatExitsHasNoEffect) {
  run_group(Placement::processes, 2, [](Communicator& comm) {
    Future future = comm.barrier(async);
    future.wait();
    Child([&] {
      EXPECT_FAILS(comm.barrier(), invalid_argument, {}, {"fork"});
      EXPECT_FAILS(future.wait(), invalid_argument, {}, {"fork"});
      future = {};
      comm = {};
    }).join();
    std::this_thread::sleep_for(comm.rank() * 50ms);
    expect_usable(comm);
  });
}

TEST(Fork, AChildDoesNotKeepItsDeadParentAlive) {
  const Gate noticed;
  run_group(Placement::processes, 2, [&](Communicator& comm) {
    if (comm.rank() == 1) {
      if (fork() != 0) die();
      noticed.await();
      _exit(0);
    }
    EXPECT_FAILS(comm.barrier(), peer_lost, {1});
    noticed.open();
  });
}

}  // namespace
}  // namespace unisono::test
