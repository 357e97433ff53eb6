// Communicator::shrink: going on without some ranks.
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include <unisono/unisono.h>

#include "api/c/handles.hpp"
#include "support/hosts.hpp"
#include "support/served_store.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

UNISONO_IN_EVERY_PLACEMENT(Shrink);

// Tests for the placements in which a rank can be killed.
class ShrinkAfterDeath : public Placed {};
INSTANTIATE_TEST_SUITE_P(, ShrinkAfterDeath,
                         testing::Values(Placement::processes, Placement::hosts),
                         testing::PrintToStringParamName());

void expect_group(Communicator& next, const Communicator& old, const std::vector<int>& parents) {
  ASSERT_THAT(next.parent_ranks(), testing::ElementsAreArray(parents));
  EXPECT_EQ(parents.at(next.rank()), old.rank());
  for (uint64_t seed = 0; seed < 12; ++seed) check(next, Scenario::random(seed, 1 << 18));
}

TEST_P(ShrinkAfterDeath, OfAnyRanksKeepsTheRestInOrder) {
  for (const std::vector<int>& survivors : {std::vector{1, 2, 3, 4}, {0, 2, 4}, {2, 3}, {3}}) {
    const StartingLine line;
    run(5, [&](Communicator& comm) {
      comm.barrier();
      line.await(5);
      if (!std::ranges::binary_search(survivors, comm.rank())) die();
      EXPECT_THROW(comm.barrier(), Error);
      Communicator next = comm.shrink();
      expect_group(next, comm, survivors);
      EXPECT_FALSE(comm.health());
    });
  }
}

TEST_P(ShrinkAfterDeath, DuringTheShrinkLeavesThatRankOutToo) {
  for (const int victim : {0, 2}) {
    const StartingLine line;
    const Gate killed;
    run(5, [&](Communicator& comm) {
      comm.barrier();
      line.await(5);
      if (comm.rank() == 4) die();
      const std::jthread killer([&] {
        if (comm.rank() != victim) return;
        std::this_thread::sleep_for(300ms);
        killed.open();
        die();
      });
      if (comm.rank() == 3) {
        killed.await();
        std::this_thread::sleep_for(500ms);
      }
      Communicator next = comm.shrink();
      expect_group(next, comm, victim == 0 ? std::vector{1, 2, 3} : std::vector{0, 1, 3});
    });
  }
}

TEST_P(ShrinkAfterDeath, AgainAndAgainDownToOne) {
  const StartingLine line;
  run(4, [&](Communicator& comm) {
    while (comm.size() > 1) {
      const SymmetricArray<int> array = comm.allocate<int>(10);
      Communicator half = comm.split(comm.rank() % 2);
      expect_usable(half);
      line.await(comm.size());
      if (comm.rank() == 0) die();
      EXPECT_THROW(comm.barrier(), Error);
      const int size = comm.size();
      comm = comm.shrink();
      ASSERT_EQ(comm.size(), size - 1);
    }
    expect_usable(comm);
  });
}

TEST_P(Shrink, ReleasesRanksThatWaitAndKeepsAllWhoCome) {
  run(3, [](Communicator& comm) {
    EXPECT_TRUE(comm.parent_ranks().empty());
    if (comm.rank() != 1) {
      EXPECT_FAILS(comm.barrier(), Code::aborted, {1}, {"rank 1 called shrink()"});
    }
    EXPECT_FAILS(comm.shrink({.timeout = 0s}), Code::invalid_argument, {comm.rank()});
    Communicator next = comm.shrink();
    expect_group(next, comm, {0, 1, 2});
    EXPECT_FAILS(comm.shrink(), Code::invalid_argument, {}, {"before"});
  });
}

TEST_P(Shrink, DoesNotWaitForARankThatHasLeft) {
  run(3, [](Communicator& comm) {
    if (comm.rank() == 0) return;
    Communicator next = comm.shrink();
    expect_group(next, comm, {1, 2});
  });
}

TEST_P(Shrink, LeavesOutARankThatIsLateEvenOnceTheOldGroupIsDropped) {
  for (const int late : {0, 1}) {
    const Gate formed;
    const Gate told;
    run(3, [&](Communicator& comm) {
      if (comm.rank() == late) {
        formed.await(2);
        EXPECT_FAILS(comm.shrink(), Code::aborted, {late}, {"without rank"});
        return told.open();
      }
      comm = comm.shrink({.timeout = 2s});
      EXPECT_THAT(comm.parent_ranks(), testing::ElementsAre(1 - late, 2));
      expect_usable(comm);
      formed.open();
      told.await();
    });
  }
}

TEST_P(Shrink, NeedsAMajorityOfTheLiving) {
  const Gate refused;
  run(4, [&](Communicator& comm) {
    if (comm.rank() < 2) {
      try {
        comm.shrink({.timeout = 500ms});
        ADD_FAILURE() << "half of the ranks formed a group";
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), Code::aborted);
        EXPECT_THAT(error.ranks(), testing::IsSupersetOf({2, 3}));
      }
      refused.open();
    }
    refused.await(2);
  });
}

TEST_P(Shrink, WithoutNamedRanksNeitherWaitsForThemNorCountsThem) {
  const Gate formed;
  const Gate told;
  run(5, [&](Communicator& comm) {
    const int rank = comm.rank();
    if (rank != 1 && rank != 4) {
      formed.await(2);
      EXPECT_FAILS(comm.shrink(), Code::aborted, {rank}, {"as gone"});
      return told.open();
    }
    for (const int bad : {-1, 5, rank})
      EXPECT_FAILS(comm.shrink_without({0, bad}), Code::invalid_argument, {rank}, {"as gone"});
    Communicator next =
        comm.shrink_without(rank == 1 ? std::vector{0, 2, 3} : std::vector{3, 0, 2, 3});
    EXPECT_THAT(next.parent_ranks(), testing::ElementsAre(1, 4));
    expect_usable(next);
    formed.open();
    told.await(3);
  });
}

// The named ranks are a majority, and react to the failure as they would to any other.
TEST_P(Shrink, TellsNamedRanksThatAreAliveAndCallItToo) {
  const Gate told;
  run(5, [&](Communicator& comm) {
    if (comm.rank() < 3) {
      EXPECT_THROW(comm.barrier(), Error);
      EXPECT_FAILS(comm.shrink(), Code::aborted, {comm.rank()}, {"as gone"});
      return told.open();
    }
    if (comm.rank() == 4) told.await(3);
    Communicator next = comm.shrink_without({0, 1, 2});
    EXPECT_THAT(next.parent_ranks(), testing::ElementsAre(3, 4));
    expect_usable(next);
  });
}

TEST_P(Shrink, WithListsThatDifferIsAMismatchOnAllCallers) {
  for (const int odd : {0, 2}) {
    const Gate refused;
    run(5, [&](Communicator& comm) {
      if (comm.rank() == 4) return refused.await(4);
      const auto error = internal::caught(
          [&] { comm.shrink_without(comm.rank() == odd ? std::vector<int>() : std::vector{4}); });
      refused.open();
      EXPECT_EQ(error.value().code(), Code::mismatch) << error->what();
      EXPECT_THAT(error->ranks(), testing::Contains(odd));
      EXPECT_THAT(error->what(), testing::HasSubstr("named rank 4 as gone"));
    });
  }
}

TEST_P(Shrink, GivesAHostToOnlyOneOfTwoGroupsThatNameEachOther) {
  const Shared<std::atomic<int>> groups;
  const StartingLine line;
  run(3, [&](Communicator& comm) {
    line.await(3);
    if (comm.rank() != 1) {
      const auto error = internal::caught([&] {
        Communicator next = comm.shrink_without({1, 2 - comm.rank()});
        expect_usable(next);
        ++*groups;
      });
      if (error) {
        EXPECT_EQ(error->code(), Code::aborted) << error->what();
      }
    }
    line.await(3);
  });
  EXPECT_EQ(*groups, 1);
}

// To each side, the other looks like a host that has lost power.
TEST(ShrinkAcrossHosts, GivesAGroupToEachHalfOfACutThatNamesTheOther) {
  REQUIRE_HOSTS();
  const Hosts hosts(3);
  const StartingLine line;
  hosts.run({0, 0, 1, 2}, [&](Communicator& comm) {
    comm.barrier();
    line.await(4);
    if (comm.rank() == 0)
      hosts.drop(0), hosts.drop(1, "ip saddr 10.0.0.1"), hosts.drop(2, "ip saddr 10.0.0.1");
    line.await(4);
    EXPECT_THROW(comm.barrier(with_timeout(100ms)), Error);
    const std::array<std::vector<int>, 2> sides{{{0, 1}, {2, 3}}};
    Communicator next = comm.shrink_without(sides.at(1 - (comm.rank() / 2)));
    EXPECT_THAT(next.parent_ranks(), testing::ElementsAreArray(sides.at(comm.rank() / 2)));
    expect_usable(next);
  });
}

TEST(ShrinkAcrossHosts, NeedsNeitherRankZeroNorItsStore) {
  REQUIRE_HOSTS();
  const Hosts hosts(3);
  const StartingLine line;
  hosts.run_ranks({0, 1, 1, 2}, [&](int rank) {
    const std::string address = hosts.address_of(0) + ":29500";
    std::optional<TcpStoreServer> server;
    if (rank == 0) server.emplace(address, "token");
    Communicator comm = connect(tcp_store(address, "token"), rank, 4, test_options());
    comm.barrier();
    line.await(4);
    if (rank == 0) die();
    EXPECT_THROW(comm.barrier(), Error);
    Communicator next = comm.shrink();
    expect_group(next, comm, {1, 2, 3});
  });
}

// The network is cut in mid-call, so that connections break. A broken connection must not be taken
// for a dead rank.
TEST(ShrinkAcrossHosts, GivesAGroupOnlyToTheLargerSideOfACut) {
  REQUIRE_HOSTS();
  for (const std::vector<int>& layout : {std::vector{0, 0, 1, 1, 2}, {0, 0, 1, 2}}) {
    const Hosts hosts(3);
    const StartingLine line;
    hosts.run(layout, [&](Communicator& comm) {
      std::vector<float> values(1 << 18);
      comm.all_reduce(values);
      line.await(comm.size());
      const std::jthread cutter([&] {
        if (comm.rank() != 0) return;
        hosts.drop(0), hosts.drop(1, "ip saddr 10.0.0.1"), hosts.drop(2, "ip saddr 10.0.0.1");
        hosts.shell(0, "ss --kill --tcp state established >/dev/null 2>&1 || true");
      });
      EXPECT_THROW(while (true) comm.all_reduce(values, with_timeout(1s)), Error);
      std::optional<Communicator> next;
      const auto error = internal::caught([&] { next = comm.shrink({.timeout = 4s}); });
      if (comm.size() == 5 && comm.rank() >= 2) {
        EXPECT_FALSE(error) << error->what();
        if (next) expect_group(*next, comm, {2, 3, 4});
      } else {
        EXPECT_EQ(error.value().code(), Code::aborted) << error->what();
      }
      line.await(comm.size());
    });
  }
}

TEST(ShrinkMemory, DoesNotGrowWithEachShrink) {
  const auto shared_bytes = [] {
    off_t most = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      struct stat status{};
      std::error_code ignored;
      if (read_symlink(entry, ignored).string().starts_with("/memfd:unisono-group") &&
          stat(entry.path().c_str(), &status) == 0)
        most = std::max(most, status.st_blocks * 512);
    }
    return most;
  };
  run_group(Placement::processes, 2, [&](Communicator& comm) {
    off_t first = 0;
    for (int generation = 0; generation < 1000; ++generation) {
      if (generation % 100 == 0) check(comm, {.count = 1 << 20});
      if (generation == 0) first = shared_bytes();
      comm.barrier();
      comm = comm.shrink();
    }
    comm.barrier();
    EXPECT_LE(shared_bytes(), first);
    EXPECT_LT(shared_bytes(), 100 << 10);
  });
}

TEST(ShrinkInC, GivesTheOldNumbers) {
  run_group(Placement::processes, 3, [](Communicator& group) {
    unisono_comm comm{std::move(group)};
    if (unisono_rank(&comm) == 1) die();
    EXPECT_EQ(unisono_parent_ranks(&comm), nullptr);
    unisono_comm* next = nullptr;
    ASSERT_EQ(unisono_shrink(&comm, nullptr, &next), UNISONO_OK);
    EXPECT_THAT(std::span(unisono_parent_ranks(next), unisono_size(next)),
                testing::ElementsAre(0, 2));
    EXPECT_EQ(unisono_barrier(next, nullptr, nullptr), UNISONO_OK);
    unisono_comm_destroy(next);
  });
}

TEST(ShrinkInC, LeavesOutNamedRanks) {
  std::vector<Communicator> group = in_process(2);
  unisono_comm comm{std::move(group[1])};
  unisono_comm* next = nullptr;
  EXPECT_EQ(unisono_shrink_without(&comm, nullptr, 1, nullptr, &next), UNISONO_INVALID_ARGUMENT);
  EXPECT_TRUE(group[0].health());
  const int gone = 0;
  ASSERT_EQ(unisono_shrink_without(&comm, &gone, 1, nullptr, &next), UNISONO_OK);
  EXPECT_THAT(std::span(unisono_parent_ranks(next), unisono_size(next)), testing::ElementsAre(1));
  unisono_comm_destroy(next);
}

}  // namespace
}  // namespace unisono::test
