// The other tests see what happens in a child process only through Child.
#include "support/child.hpp"

#include <unistd.h>

#include <csignal>
#include <thread>

#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

namespace unisono::test {
namespace {

TEST(Children, MayBeKilledOnRequest) {
  Child(die).join();
  Child([] { pause(); }).kill();
  Child victim([] { pause(); });
  Child([&] { kill_child(victim.pid()); }).join();
  victim.join();
  EXPECT_TRUE(victim.has_ended());
}

TEST(Children, FailOnAnyOtherKill) {
  Child joined([] { raise(SIGKILL); });
  EXPECT_NONFATAL_FAILURE(joined.join(), "wait status 9");

  Child killed_too_late([] { raise(SIGKILL); });
  eventually([&] { return killed_too_late.has_ended(); });
  EXPECT_NONFATAL_FAILURE(killed_too_late.kill(), "wait status 9");
}

TEST(Children, KeepAFailureWhenKilled) {
  const Gate failed;
  Child child([&] {
    ADD_FAILURE() << "this failure is intended";
    failed.open();
    pause();
  });
  failed.await();
  EXPECT_NONFATAL_FAILURE(child.kill(), "failed before it was killed");
}

#if defined(__SANITIZE_ADDRESS__)
TEST(Children, FailOnALeak) {
  // Leak on a thread that then ends, so that no stack or register keeps the pointer.
  Child child([] { std::thread([] { std::ignore = new int(1); }).join(); });
  EXPECT_NONFATAL_FAILURE(child.join(), "wait status 256");
}
#endif

}  // namespace
}  // namespace unisono::test
