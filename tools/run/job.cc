// The launcher is two processes, so that either can clean up when the other is killed. The process
// that the user started only forwards signals. The other, the supervisor, is the ranks' parent. All
// processes stay in the user's process group, so job control and the terminal work as for one
// program.
#include "run/job.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <tuple>

#include "core/errors.hpp"
#include "run/children.hpp"
#include "run/supervisor.hpp"

namespace unisono::tools {
namespace {

// Tells whether a signal went to the whole process group, which Linux does not say. An idle `cat`
// in the group blocks the signals, so /proc shows those that it got. It is another program, so that
// `pkill unisono` misses it as it misses the ranks.
class Bystander {
 public:
  explicit Bystander(const sigset_t& blocked) : plan_{{"cat"}, {}, blocked, {}} {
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
  ChildPlan plan_;
  pid_t pid_;
  uint64_t got_ = 0;
};

}  // namespace

int launch(const Job& job) {
  sigset_t awaited;
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, SIGPIPE, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&awaited, signal);
  }
  sigset_t original;
  pthread_sigmask(SIG_BLOCK, &awaited, &original);
  adopt_orphans();

  Pipe signal_pipe;
  std::fflush(nullptr);
  const pid_t supervisor = fork();
  if (supervisor < 0) throw internal::os_error("cannot start a process");
  if (supervisor == 0) {
    signal_pipe.writer = {};
    return supervise(job, signal_pipe.reader, original);
  }

  Bystander bystander(awaited);
  int status = 0;
  while (waitpid(supervisor, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&awaited, &info);
    if (signal < 0 || signal == SIGCHLD || signal == SIGPIPE) continue;
    // The terminal sends Ctrl-C and Ctrl-\ to the whole group.
    const bool is_typed = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
    const Forwarded message{signal, bystander.has_got(signal) || is_typed};
    std::ignore = write(signal_pipe.writer.get(), &message, sizeof(message));
  }
  if (WIFSIGNALED(status)) end_all_descendants();
  return shell_status(status);
}

}  // namespace unisono::tools
