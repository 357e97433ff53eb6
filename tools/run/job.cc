// The launcher is two processes, so that either can clean up when the other is killed. The process
// that the user started only forwards signals. The other, the supervisor, is the ranks' parent. All
// processes stay in the user's process group, so job control and the terminal work as for one
// program.
#include "run/job.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <tuple>

#include "core/errors.hpp"
#include "run/children.hpp"
#include "run/supervisor.hpp"

namespace unisono::tools {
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

  int status = 0;
  while (waitpid(supervisor, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&awaited, &info);
    if (signal < 0 || signal == SIGCHLD || signal == SIGPIPE) continue;
    // The terminal sends Ctrl-C and Ctrl-\ to the whole group.
    const bool is_typed = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
    const Forwarded message{signal, is_typed};
    std::ignore = write(signal_pipe.writer.get(), &message, sizeof(message));
  }
  if (WIFSIGNALED(status)) end_all_descendants();
  return shell_status(status);
}

}  // namespace unisono::tools
