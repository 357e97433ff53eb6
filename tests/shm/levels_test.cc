// Hosts whose ranks share several last-level caches, on machines that the tests describe.
#include "shm/levels.hpp"

#include <thread>

#include "os/cpu.hpp"
#include "support/conformance.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

using internal::FlagKind;
using internal::Levels;

class DescribedMachine {
 public:
  explicit DescribedMachine(int (*cache_of)(int)) { internal::described_cache_of = cache_of; }
  DescribedMachine(const DescribedMachine&) = delete;
  DescribedMachine& operator=(const DescribedMachine&) = delete;
  ~DescribedMachine() { internal::described_cache_of = nullptr; }
};

int in_fives(int rank) { return rank / 5; }
int in_turn(int rank) { return rank % 3; }

TEST(TwoLevels, FewFlagsCrossBetweenCaches) {
  std::vector<int> caches(128);
  for (int rank = 0; rank < 128; ++rank) caches[rank] = rank / 8;
  int crossing = 0;
  int within = 0;
  for (int rank = 0; rank < 128; ++rank) {
    const Levels levels = Levels::find(caches, rank).value();
    for (const FlagKind kind : {FlagKind::own, FlagKind::set, FlagKind::release}) {
      for (const int owner : levels.polled(kind)) {
        if (owner != rank) ++(caches[owner] == caches[rank] ? within : crossing);
      }
    }
  }
  EXPECT_EQ(crossing, 16 * 15);
  EXPECT_EQ(within, 2 * 16 * 7);
}

TEST(TwoLevels, AreOnlyForLargeTeamsOfBoundRanks) {
  std::vector<int> caches(32);
  EXPECT_FALSE(Levels::find(caches, 0));
  std::fill_n(caches.begin(), 8, 1);
  EXPECT_TRUE(Levels::find(caches, 0));
  EXPECT_FALSE(Levels::find(std::span(caches).first(16), 0));
  caches.back() = -1;
  EXPECT_FALSE(Levels::find(caches, 0));
}

TEST(TwoLevels, GiveTheSameBits) {
  for (const auto& [placement, cache_of] :
       {std::pair(Placement::threads, &in_fives), std::pair(Placement::processes, &in_turn)}) {
    const DescribedMachine machine(cache_of);
    run_group(placement, 18, [](Communicator& comm) {
      check(comm, {.count = 1});
      EXPECT_EQ(comm.last_algorithm(), Algorithm::two_shot);  // with one level it is inline
      conformance::all_forms(conformance::on_host(comm), 3);
      for (const size_t count : {0, 5, 3001, 170'003}) {
        check(comm, {.count = count, .op = Op::avg, .in_place = true});
        check(comm, {.count = count, .dtype = DType::bf16, .hostile = true});
        check(comm, {.collective = Collective::reduce, .count = count, .seed = count});
      }
    });
  }
}

TEST(TwoLevels, NameAMismatchAndWakeForALateRank) {
  const DescribedMachine machine(in_fives);
  run_group(Placement::threads, 18, [](Communicator& comm) {
    std::array<float, 2> values{};
    for (const int odd : {5, 7}) {  // a leader and a member
      const size_t count = comm.rank() == odd ? 2 : 1;
      EXPECT_FAILS(comm.all_reduce({values.data(), count}), Code::mismatch, {odd});
      if (comm.rank() == odd) std::this_thread::sleep_for(50ms);
      expect_usable(comm);
    }
  });
}

TEST(TwoLevels, NameARankThatHasLeft) {
  const DescribedMachine machine(in_fives);
  for (const int gone : {5, 7}) {
    run_group(Placement::threads, 18, [&](Communicator& comm) {
      comm.barrier();
      if (comm.rank() == gone) return void(comm = {});
      EXPECT_FAILS(comm.barrier(), Code::peer_lost, {gone});
    });
  }
}

}  // namespace
}  // namespace unisono::test
