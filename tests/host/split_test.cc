#include <sys/resource.h>

#include "support/group.hpp"
#include "support/limit.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

UNISONO_IN_EVERY_PLACEMENT(Split);

TEST_P(Split, GroupsByColorAndOrdersByKey) {
  run(7, [](Communicator& comm) {
    Communicator part =
        comm.split(comm.rank() == 6 ? no_color : comm.rank() % 2, -(comm.rank() / 4));
    ASSERT_EQ(static_cast<bool>(part), comm.rank() != 6);
    if (part) {
      const int mine = comm.rank();
      std::vector<int> members(part.size());
      part.all_gather({&mine, 1}, members);
      EXPECT_EQ(members, (mine % 2 == 0 ? std::vector{4, 0, 2} : std::vector{5, 1, 3}));
      check(part, {.count = 100'000});
    }
    expect_usable(comm);
  });
}

TEST_P(Split, PartsNestAndOutliveTheirParent) {
  run(4, [](Communicator& comm) {
    Communicator half = comm.split(comm.rank() / 2);
    comm = {};
    Communicator single = half.split(half.rank());
    EXPECT_EQ(single.to_string(), "rank 0 of 1 (host, threads)");
    EXPECT_THAT(half.to_string(),
                testing::HasSubstr(GetParam() == Placement::hosts       ? "2 hosts"
                                   : GetParam() == Placement::processes ? "processes"
                                                                        : "threads"));
    expect_usable(single);
    expect_usable(half);
  });
}

TEST_P(Split, PartsFailApart) {
  run(4, [](Communicator& comm) {
    Communicator half = comm.split(comm.rank() % 2);
    if (comm.rank() == 2) half.abort();
    if (comm.rank() % 2 == 0) {
      EXPECT_FAILS(half.barrier(), Code::aborted, {1});
    } else {
      expect_usable(half);
    }
    expect_usable(comm);
  });
}

TEST(SplitFailure, OnOneRankReachesAllAndChangesNothing) {
  run_group(Placement::processes, 4, [](Communicator& comm) {
    {
      const Limit limit(RLIMIT_FSIZE, comm.rank() == 2 ? 4096 : RLIM_INFINITY);
      EXPECT_FAILS(comm.split(comm.rank() / 2), Code::out_of_memory, {2},
                   {"split #1: rank 2", "ulimit -f"});
    }
    Communicator half = comm.split(comm.rank() / 2);
    expect_usable(half);
  });
}

}  // namespace
}  // namespace unisono::test
