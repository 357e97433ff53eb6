// A group has at most one successor, whatever the network does, and whenever a rank wakes.
#include <csignal>
#include <numeric>
#include <thread>

#include "api/access.hpp"
#include "support/hosts.hpp"
#include "support/usage.hpp"

namespace unisono::test {
namespace {

class HostsSuccessor : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

TEST_F(HostsSuccessor, AFirewallThatRejectsMakesNobodyLookDead) {
  const Hosts hosts(3);
  const StartingLine line;
  for (const std::string how : {"reject", "reject with tcp reset"}) {
    hosts.run({0, 1, 2}, [&](Communicator& comm) {
      comm.barrier();
      line.await(3);
      if (comm.rank() == 0) {
        hosts.filter(0, "meta l4proto tcp " + how);
        for (const int host : {1, 2})
          hosts.filter(host, "ip saddr 10.0.0.1 meta l4proto tcp " + how);
        hosts.shell(0, "ss --kill --tcp state established >/dev/null 2>&1 || true");
      }
      line.await(3);
      EXPECT_THROW(comm.barrier(with_timeout(200ms)), Error);
      if (comm.rank() == 0) {
        EXPECT_FAILS(comm.shrink({.timeout = 500ms}), Code::aborted, {1, 2}, {"no majority"});
      } else {
        const Communicator next = comm.shrink({.timeout = 2s});
        EXPECT_THAT(next.parent_ranks(), testing::ElementsAre(1, 2));
      }
      line.await(3);
      hosts.mend(comm.rank());
    });
  }
}

// Ranks 0 and 1 go on without rank 2, take in a newcomer, and then end. To rank 2, all others of
// its group are dead, but the job is not.
TEST_F(HostsSuccessor, ARankThatWakesLateLearnsThatItWasLeftOut) {
  const Hosts hosts(3);
  for (const bool are_killed : {false, true}) {
    const Folder folder;
    const Shared<std::array<std::atomic<pid_t>, 3>> pids;
    const StartingLine line;
    hosts.run_ranks({0, 1, 2, 2}, [&](int index) {
      const auto store = file_store(folder.path);
      if (index == 3) {
        Communicator comm = join(store, test_options());
        line.await(3);
        EXPECT_THROW(comm.barrier(), Error);
        EXPECT_EQ(comm.shrink().size(), 1);
        return void(kill(pids->at(2), SIGCONT));
      }
      Communicator comm = connect(store, index, 3, test_options());
      pids->at(index) = getpid();
      line.await(3);
      if (index == 2) {
        raise(SIGSTOP);
        EXPECT_FAILS(comm.shrink(), Code::aborted, {2}, {"without rank 2"});
        return;
      }
      Communicator next = comm.shrink({.timeout = 1s}).split(0, 0, test_options()).grow(1, store);
      EXPECT_EQ(next.size(), 3);
      line.await(3);
      if (are_killed) die();
    });
  }
}

TEST_F(HostsSuccessor, NeedsNoWaitForAWholeHostOfRanksThatDieAtOnce) {
  const StartingLine line;
  Hosts(2).run({0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1}, [&](Communicator& comm) {
    line.await(comm.size());
    if (comm.rank() >= 4) die();
    EXPECT_THAT(comm.shrink({.timeout = 1h}).parent_ranks(), testing::ElementsAre(0, 1, 2, 3));
  });
}

TEST_F(HostsSuccessor, NeedsNoWaitForManyHostsThatDieAtOnce) {
  for (const auto& [count, survivors] : {std::pair{7, 1}, std::pair{20, 11}}) {
    std::vector<int> places(count);
    std::iota(places.begin(), places.end(), 0);
    const StartingLine line;
    Hosts(count).run(places, [&](Communicator& comm) {
      line.await(count);
      if (comm.rank() >= survivors) die();
      EXPECT_EQ(comm.shrink({.timeout = 1h}).size(), survivors);
    });
  }
}

// A proxy that ends would close the connection just so, while both ranks live.
TEST_F(HostsSuccessor, IsNotWonOnTheEndOfATranslatedConnection) {
  const Hosts hosts(2);
  hosts.shell(1,
              "ip address add 10.0.0.99/24 dev eth0; "
              "nft 'add table ip n; add chain ip n o { type nat hook postrouting priority 100; }; "
              "add rule ip n o oif eth0 snat to 10.0.0.99'");
  hosts.drop(1, "tcp flags == syn");
  const StartingLine line;
  hosts.run({0, 1}, [&](Communicator& comm) {
    line.await(2);
    if (comm.rank() == 1) die();
    EXPECT_FAILS(comm.shrink({.timeout = 500ms}), Code::aborted, {1}, {"no majority"});
  });
}

// Whether the others see a lifeline or a connection end, the rank stays in their electorate.
TEST_F(HostsSuccessor, IsDeniedToHalfOfAGroupWhoseOtherHalfHasMovedOn) {
  const Hosts hosts(2);
  for (const std::vector<int>& layout : {std::vector{0, 0}, {0, 1}}) {
    hosts.run(layout, [](Communicator& comm) {
      if (comm.rank() == 1) {
        internal::Access::engine(comm).backend().health().announce(internal::Commitment::moved_on);
        die();
      }
      EXPECT_FAILS(comm.shrink({.timeout = 200ms}), Code::aborted, {1}, {"no majority"});
    });
  }
}

// A member dies at one point of a grow after another. The other member then goes on with or without
// the newcomer, but never beside it.
TEST_F(HostsSuccessor, OfAGrowThatLosesAMemberIsOneGroup) {
  const Hosts hosts(3);
  for (int delay = 0; delay < 12; ++delay) {
    const Folder folder;
    const Shared<std::array<std::atomic<int>, 3>> sizes;
    const Gate connected;
    const Gate settled;
    hosts.run_ranks({0, 1, 2}, [&](int index) {
      const auto store = file_store(folder.path);
      Options options{.timeout = 500ms};
      options.interrupted = [&] { return index == 2 && settled.is_open(); };
      Communicator comm;
      if (index < 2)
        comm = connect(store, index, 2, test_options()).split(0, 0, options), connected.open();
      connected.await(2);
      const std::jthread killer([&] {
        if (index == 1) std::this_thread::sleep_for(delay * 4ms), die();
      });
      internal::caught([&] { comm = index < 2 ? comm.grow(1, store) : join(store, options); });
      if (index == 1) pause();
      internal::caught([&] { sizes->at(index) = comm.shrink().size(); });
      if (index == 0) settled.open();
    });
    EXPECT_FALSE(sizes->at(0) == 1 && sizes->at(2) == 1) << delay;
  }
}

TEST_F(HostsSuccessor, AfterSuccessorLeavesNothingBehind) {
  Hosts(2).over("tcp").run({0, 0, 1}, [](Communicator& comm) {
    const auto shrink = [&](int times) {
      for (int count = 0; count < times; ++count) {
        comm = comm.shrink();
        ASSERT_EQ(comm.size(), 3);
      }
      expect_usable(comm);
    };
    shrink(20);
    const Usage before = Usage::now();
    shrink(kIsSanitized ? 50 : 1000);
    // Control connections open only when a rank has had to wait.
    expect_no_more_handles_than({before.descriptors + 2, before.threads, 0});
    if (!kIsSanitized) {
      EXPECT_LE(Usage::now().resident_bytes, before.resident_bytes + (256 << 10));
    }
    comm.barrier();
  });
}

}  // namespace
}  // namespace unisono::test
