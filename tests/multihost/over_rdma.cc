// What scripts/test-rdma runs on each of its two emulated hosts. RDMA_HOST is 0 or 1, and
// RDMA_FOLDER is a folder that they share. The hosts are a thousand times slower than real ones.
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <thread>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "os/handles.hpp"
#include "support/conformance.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

// Runs this host's half of a group's ranks. `body` is given the rank, and a function that connects.
void run_own_ranks(int size, const std::string& name,
                   const std::function<void(int, const std::function<Communicator()>&)>& body) {
  const int first = std::stoi(internal::environment_variable("RDMA_HOST").value()) * size / 2;
  const auto store =
      prefixed_store(file_store(internal::environment_variable("RDMA_FOLDER").value()), name);
  run_ranks(Placement::processes, size / 2, [&](int local) {
    body(first + local, [&] {
      return connect(store, first + local, size, {.timeout = 5min, .warn_after = 2min});
    });
  });
}

TEST(Rdma, GivesTheReferencesResults) {
  run_own_ranks(4, "results", [](int rank, const auto& join) {
    Communicator comm = join();
    EXPECT_THAT(comm.to_string(), testing::HasSubstr("UCX"));
    conformance::all_forms(conformance::on_host(comm), 33);
    for (const Collective collective : all_collectives())
      check(comm, {.collective = collective, .count = 20'001});
    check(comm, {.count = 300'001});
    for (const size_t count : {1, 100'000}) {
      std::vector<int> values(count, rank);
      rank < 2 ? comm.send(values, rank + 2) : comm.recv(values, rank - 2);
      EXPECT_TRUE(values == std::vector(count, rank % 2));
    }
    Communicator part = comm.split(rank % 2);
    expect_usable(part);
  });
}

TEST(Rdma, NamesADeadRankAndGoesOnWithoutIt) {
  run_own_ranks(4, "death", [](int rank, const auto& join) {
    Communicator comm = join();
    expect_usable(comm);
    // Rank 2 leads its host, so it is the one that holds the RDMA connection.
    std::array<int, 1> token{};
    if (rank != 2) comm.send(token, 2);
    for (int others = 0; rank == 2 && others < 3; ++others) comm.recv(token, any_source);
    if (rank == 2) std::this_thread::sleep_for(2s), die();
    EXPECT_FAILS(comm.barrier(), Code::peer_lost, {2});
    comm = comm.shrink();
    EXPECT_THAT(comm.parent_ranks(), testing::ElementsAre(0, 1, 3));
    EXPECT_THAT(comm.to_string(), testing::HasSubstr("UCX"));
    check(comm, {.count = 20'001});
  });
}

// Root is not bound by the limit. A process must give that up before it opens the device.
void give_up_the_right_to_lock() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> capabilities{};
  ASSERT_EQ(syscall(SYS_capget, &header, capabilities.data()), 0);
  capabilities[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  ASSERT_EQ(syscall(SYS_capset, &header, capabilities.data()), 0);
}

// The limit runs out as UCX starts, in a split, and in a later call.
TEST(Rdma, TooLittleLockedMemoryIsAnErrorThatNamesTheRankAndTheLimit) {
  for (const int step : {0, 1, 2}) {
    SCOPED_TRACE(step);
    run_own_ranks(2, "limit" + std::to_string(step), [&](int rank, const auto& join) {
      give_up_the_right_to_lock();
      // Less than a rank keeps in reserve, but enough for what UCX's own thread pins meanwhile.
      std::string said = "ulimit -l is ";
      const auto reach = [&](int now) {
        if (rank != 1 || now != step) return;
        const rlim_t bytes = internal::pinned_bytes() + (44 << 20);
        const rlimit limit{bytes, bytes};
        setrlimit(RLIMIT_MEMLOCK, &limit);
        said += internal::format_size(bytes);
      };
      const auto work = [&] {
        reach(0);
        Communicator comm = join();
        expect_usable(comm);
        reach(1);
        Communicator part = comm.split(0);
        reach(2);
        check(part, {.collective = Collective::all_to_all, .count = 150'000});
      };
      const std::optional<Error> error = internal::caught(work);
      EXPECT_THAT(error.value().ranks(), testing::ElementsAre(1)) << error->what();
      EXPECT_THAT(error->what(), testing::HasSubstr(said));
    });
  }
}

}  // namespace
}  // namespace unisono::test
