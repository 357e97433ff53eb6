// Faults that other tests rule out on one host, here across hosts.
#include <sys/mount.h>

#include <thread>

#include "support/hosts.hpp"
#include "support/limit.hpp"
#include "support/trial.hpp"
#include "support/usage.hpp"

namespace unisono::test {
namespace {

class HostsCases : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

TEST_F(HostsCases, AnInterruptEndsACallAShrinkAndASetUp) {
  const Hosts hosts(2);
  const Folder folder;
  const Gate ended;
  hosts.run_ranks({0, 1}, [&](int rank) {
    std::atomic<bool> is_interrupted = false;
    Options options = test_options();
    options.interrupted = [&] { return is_interrupted.load(); };
    Communicator comm = connect(file_store(folder.path), rank, 2, options);
    comm.barrier();
    if (rank == 0) {
      ended.await();
      EXPECT_FAILS(comm.barrier(), Code::aborted, {1}, {"interrupted"});
      return;
    }
    is_interrupted = true;
    EXPECT_FAILS(comm.barrier(), Code::aborted, {1}, {"interrupted"});
    EXPECT_FAILS(comm.shrink(), Code::aborted, {1}, {"interrupted"});
    EXPECT_FAILS(connect(file_store(folder.path), 1, 2, options), Code::aborted, {1});
    ended.open();
  });
}

// This counts processor time, which a busy machine does not lengthen.
TEST_F(HostsCases, ALongWaitLeavesTheCoreIdle) {
  if (kIsSanitized) GTEST_SKIP() << "most of the time would be the sanitizer's own";
  Hosts(2).run({0, 1, 1}, [](Communicator& comm) {
    comm.barrier();
    const std::clock_t start = std::clock();
    if (comm.rank() == 0) std::this_thread::sleep_for(3s);
    comm.barrier();
    EXPECT_LT(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC, 0.02 * 3);
  });
}

TEST_F(HostsCases, AStoreMayHoldTheKeysOfAKilledJobOfAnotherSize) {
  const Hosts hosts(3);
  const Folder folder;
  for (const std::vector<int>& layout : {std::vector{0, 1}, {0, 1, 2}, {1, 0}}) {
    hosts.run_ranks(layout, [&](int rank) {
      Communicator comm =
          connect(file_store(folder.path), rank, static_cast<int>(layout.size()), test_options());
      expect_usable(comm);
      die();
    });
  }
}

TEST_F(HostsCases, AFailedAllocationInSetUpReachesAll) {
  const Hosts hosts(2);
  const Folder folder;
  hosts.run_ranks({0, 0, 1}, [&](int rank) {
    const rlimit tiny{64 << 10, RLIM_INFINITY};
    if (rank == 2) setrlimit(RLIMIT_FSIZE, &tiny);
    EXPECT_FAILS(connect(file_store(folder.path), rank, 3, test_options()), Code::out_of_memory,
                 {2}, {"ulimit -f"});
  });
}

TEST_F(HostsCases, ATinyDevShmIsEnoughAndStaysEmpty) {
  const Hosts hosts(2);
  const Folder folder;
  hosts.run_ranks({0, 0, 1}, [&](int rank) {
    // Each rank has a mount namespace of its own.
    ASSERT_EQ(mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m"), 0);
    Communicator comm = connect(file_store(folder.path), rank, 3, test_options());
    std::vector<float> values(32 << 20, 1);
    comm.all_reduce(values);
    EXPECT_EQ(std::pair(values.front(), values.back()), std::pair(3.0F, 3.0F));
    EXPECT_TRUE(std::filesystem::is_empty("/dev/shm"));
  });
}

}  // namespace
}  // namespace unisono::test
