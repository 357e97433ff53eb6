// When a wait spins.
#include "core/spin.hpp"

#include <sched.h>

#include <thread>

#include "os/cpu.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

using internal::SpinPolicy;

bool spins(const SpinPolicy& policy) {
  int polls = 0;
  policy.spin_briefly([&] { return ++polls < 0; });
  return polls > 1;
}

TEST(Spinning, StopsWhileAnotherWaiterSharesTheCoreAndResumesAfterwards) {
  const Child on_one_core([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(internal::allowed_cpus()[0], &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    SpinPolicy policy;
    policy.configure(/*is_crowded=*/false, nullptr);
    EXPECT_TRUE(spins(policy));
    const auto spins_after_a_wait = [&] {
      policy.wait_awake([] { return false; });
      return spins(policy);
    };
    {
      const std::jthread other([](const std::stop_token& stop) {
        while (!stop.stop_requested()) sched_yield();
      });
      eventually([&] { return !spins_after_a_wait(); });
    }
    eventually(spins_after_a_wait);
  });
}

TEST(Spinning, IsBriefOverAQuotaAndAbsentInACrowdedGroup) {
  const std::atomic<int> over_quota{1};
  SpinPolicy policy;
  policy.configure(/*is_crowded=*/false, &over_quota);
  int polls = 0;
  EXPECT_FALSE(policy.wait_awake([&] {
    std::this_thread::sleep_for(20us);
    return ++polls < 0;
  }));
  EXPECT_LE(polls, 2);

  policy.configure(/*is_crowded=*/true, nullptr);
  for (int wait = 0; wait < 100; ++wait) policy.wait_awake([] { return true; });
  EXPECT_FALSE(spins(policy));
}

}  // namespace
}  // namespace unisono::test
