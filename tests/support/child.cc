#include "support/child.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include <gtest/gtest.h>

#include "core/backoff.hpp"
#include "core/deadline.hpp"
#include "core/errors.hpp"

// Children start threads, whether or not their parent had any.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_options() {  // NOLINT
  return "die_after_fork=0:halt_on_error=1";
}

namespace unisono::test {
namespace {

pid_t flush_and_fork() {
  std::fflush(nullptr);
  const pid_t pid = fork();
  if (pid < 0) throw internal::os_error("cannot fork");
  return pid;
}

}  // namespace

Child::Child(const std::function<void()>& body) : pid_(flush_and_fork()) {
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (const auto error = internal::caught(body))
    ADD_FAILURE() << "a child threw: " << error->what();
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

void Child::join() {
  if (pid_ == 0) return;
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  EXPECT_TRUE(status == 0 || status == SIGKILL) << "a child ended with wait status " << status;
}

void Child::kill() {
  if (pid_ != 0) ::kill(pid_, SIGKILL);
  join();
}

void die() {
  std::fflush(nullptr);
  if (!testing::Test::HasFailure()) ::kill(getpid(), SIGKILL);
  _exit(1);
}

void eventually(const std::function<bool()>& holds) {
  const internal::Deadline deadline(std::chrono::minutes(1));
  for (internal::Backoff backoff; !holds(); backoff.pause()) {
    ASSERT_FALSE(deadline.expired()) << "it never came true";
  }
}

}  // namespace unisono::test
