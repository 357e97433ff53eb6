// Collectives that read the ordinary memory of other processes, and what happens where they cannot.
#include "local/pull.hpp"

#include <sys/prctl.h>
#include <unistd.h>

#include "base/process.hpp"
#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

constexpr std::array kPulled{Collective::all_gather, Collective::all_to_all, Collective::broadcast,
                             Collective::scatter, Collective::permute};

TEST(Pull, TakesNothingFromAProcessThatOnlyHasThePid) {
  const std::array from{std::byte{7}};
  std::array<std::byte, 1> to{};
  const auto seat = std::make_unique<internal::Seat>();
  seat->pid = getpid();
  seat->process = internal::process_identity();
  seat->process_at = reinterpret_cast<uint64_t>(&internal::process_identity());
  if (!internal::pull(*seat, reinterpret_cast<uint64_t>(from.data()), to))
    GTEST_SKIP() << "this system forbids process_vm_readv";
  EXPECT_EQ(to, from);
  EXPECT_FALSE(internal::pull(*seat, 0, to));
  seat->process = internal::random_token();
  EXPECT_FALSE(internal::pull(*seat, reinterpret_cast<uint64_t>(from.data()), to));
}

TEST(Pull, MixesWithSymmetricMemory) {
  run_group(Placement::processes, 3, [](Communicator& comm) {
    SymmetricTrials symmetric(comm, 8 << 20);
    symmetric.enabled = comm.rank() == 1;
    for (const Collective collective : kPulled) {
      for (const bool uneven : {false, true})
        check(comm, {.collective = collective, .count = 50'000, .uneven = uneven});
    }
  });
}

TEST(Pull, ThatIsRefusedMakesAllRanksStage) {
  for (const Collective collective : kPulled) {
    run_group(Placement::processes, 3, [&](Communicator& comm) {
      // Root may read any process. The others may read none that is not dumpable.
      constexpr uid_t kNobody = 65534;
      if (geteuid() == 0 && setuid(kNobody) != 0) GTEST_SKIP() << "it cannot give up its rights";
      prctl(PR_SET_DUMPABLE, 0);
      for (const uint64_t seed : {1, 2}) {
        check(comm,
              {.collective = collective, .count = 50'000, .in_place = seed == 1, .seed = seed});
        EXPECT_EQ(comm.last_algorithm(), Algorithm::one_shot);
      }
    });
  }
}

}  // namespace
}  // namespace unisono::test
