#pragma once

#include <fcntl.h>
#include <sys/wait.h>

#include <fstream>

#include "run/children.hpp"

namespace unisono::tools {

// Tells whether a signal went to the whole process group, which Linux does not say. An idle `cat`
// beside the ranks blocks the signals, so /proc shows those that it got. It is another program, so
// that `pkill unisono` misses it as it misses the ranks.
class Bystander {
 public:
  Bystander() {
    sigfillset(&plan_.signal_mask);
    getrlimit(RLIMIT_NOFILE, &plan_.file_limit);
    plan_.streams = {input_.reader.get(), nothing_.get(), nothing_.get()};
    pid_ = spawn(plan_);
  }
  Bystander(const Bystander&) = delete;
  Bystander& operator=(const Bystander&) = delete;
  ~Bystander() { end(pid_); }

  // Each signal counts once.
  bool has_got(int signal) {
    if (pending_on(pid_) != 0) {
      const pid_t old = std::exchange(pid_, spawn(plan_));
      got_ |= pending_on(old);
      end(old);
    }
    const uint64_t bit = uint64_t{1} << (signal - 1);
    return (std::exchange(got_, got_ & ~bit) & bit) != 0;
  }

 private:
  static uint64_t pending_on(pid_t pid) {
    std::ifstream status("/proc/" + std::to_string(pid) + "/status");
    uint64_t mask = 0;
    for (std::string word; status >> word;) {
      if (word == "ShdPnd:") status >> std::hex >> mask;
    }
    return mask;
  }

  static void end(pid_t pid) {
    if (pid > 0 && kill(pid, SIGKILL) == 0) waitpid(pid, nullptr, 0);
  }

  Pipe input_;
  internal::Fd nothing_{open("/dev/null", O_WRONLY | O_CLOEXEC)};
  ChildPlan plan_{{"cat"}, {}, {}, {}};
  pid_t pid_;
  uint64_t got_ = 0;
};

}  // namespace unisono::tools
