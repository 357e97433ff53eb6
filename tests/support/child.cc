#include "support/child.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>

#include <gtest/gtest.h>

#include "core/backoff.hpp"
#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "support/usage.hpp"

// Null unless LeakSanitizer is linked in.
extern "C" __attribute__((weak, visibility("default"))) int
__lsan_do_recoverable_leak_check();  // NOLINT

// Children start threads, whether or not their parent had any.
// GCC 12's runtime misreads the thread-local blocks of a library that is loaded late, such as UCX,
// and the leak check then crashes.
extern "C" __attribute__((visibility("default"))) const char* __asan_default_options() {  // NOLINT
  return "intercept_tls_get_addr=0";
}

extern "C" __attribute__((visibility("default"))) const char* __tsan_default_options() {  // NOLINT
  return "die_after_fork=0:halt_on_error=1";
}

namespace unisono::test {
namespace {

// What a wait status cannot say about a child that was killed.
struct Record {
  std::atomic<bool> kill_requested;
  std::atomic<bool> failed;
};

// One record for each process id, since one child may kill another. Only the pages in use take
// memory.
constexpr size_t kPidLimit = 4 << 20;  // the kernel's PID_MAX_LIMIT
const Shared<std::array<Record, kPidLimit>> records;

class FailureRecorder final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) records->at(getpid()).failed = true;
  }
};

// A fork drops the parent's other threads, and what only they pointed to would look leaked.
bool can_check_child_for_leaks() {
  return __lsan_do_recoverable_leak_check != nullptr && Usage::now().threads == 1;
}

// _exit skips the check that LeakSanitizer makes at exit.
void expect_no_leaks() {
  // The check traces this process, which a change of user forbids.
  prctl(PR_SET_DUMPABLE, 1);
  EXPECT_EQ(__lsan_do_recoverable_leak_check(), 0) << "a child leaked memory";
}

pid_t flush_and_fork() {
  std::fflush(nullptr);
  const pid_t pid = fork();
  if (pid < 0) throw internal::os_error("cannot fork");
  return pid;
}

}  // namespace

Child::Child(const std::function<void()>& body) {
  const bool checks_leaks = can_check_child_for_leaks();
  pid_ = flush_and_fork();
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  testing::UnitTest::GetInstance()->listeners().Append(new FailureRecorder);
  if (const auto error = internal::caught(body))
    ADD_FAILURE() << "a child threw: " << error->what();
  if (checks_leaks) expect_no_leaks();
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

bool Child::has_ended() const {
  siginfo_t info{};
  return pid_ == 0 || waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
         info.si_pid != 0;
}

bool Child::is_stopped() const {
  siginfo_t info{};
  return waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

void Child::join() {
  if (pid_ == 0) return;
  const pid_t pid = std::exchange(pid_, 0);
  int status = 0;
  while (waitpid(pid, &status, 0) < 0) {
    ASSERT_EQ(errno, EINTR) << "cannot wait for a child";
  }
  // Cleared, since the id may be used again.
  const bool kill_requested = records->at(pid).kill_requested.exchange(false);
  const bool failed = records->at(pid).failed.exchange(false);
  if (status == SIGKILL && kill_requested) {
    EXPECT_FALSE(failed) << "a child failed before it was killed";
  } else {
    EXPECT_EQ(status, 0) << "a child ended with wait status " << status;
  }
}

void Child::kill() {
  if (!has_ended()) kill_child(pid_);
  join();
}

void kill_child(pid_t pid) {
  ASSERT_GT(pid, 0);
  records->at(pid).kill_requested = true;
  ::kill(pid, SIGKILL);
}

void die() {
  std::fflush(nullptr);
  kill_child(getpid());
  _exit(1);
}

void eventually(const std::function<bool()>& holds) {
  const internal::Deadline deadline(std::chrono::minutes(1));
  for (internal::Backoff backoff; !holds(); backoff.pause()) {
    ASSERT_FALSE(deadline.expired()) << "it never came true";
  }
}

}  // namespace unisono::test
