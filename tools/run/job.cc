// The launcher is two processes, so that either can clean up when the other is killed: the one that
// the user started, which only passes on signals, and a supervisor, which is the ranks' parent. All
// stay in the user's process group, so job control and the terminal work as for one program.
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

  Pipe orders;
  std::fflush(nullptr);
  const pid_t supervisor = fork();
  if (supervisor < 0) throw internal::os_error("cannot start a process");
  if (supervisor == 0) {
    orders.writer = {};
    return supervise(job, orders.reader, original);
  }

  int status = 0;
  while (waitpid(supervisor, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&awaited, &info);
    // What was typed at the terminal has reached the ranks already.
    const bool typed = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
    if (signal < 0 || signal == SIGCHLD || signal == SIGPIPE || typed) continue;
    const auto order = static_cast<unsigned char>(signal);
    std::ignore = write(orders.writer.get(), &order, 1);
  }
  if (WIFSIGNALED(status)) end_all_descendants();
  return shell_status(status);
}

}  // namespace unisono::tools
