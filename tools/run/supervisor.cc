#include "run/supervisor.hpp"

#include <fcntl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <system_error>

#include <fmt/format.h>

#include <unisono/store.hpp>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/socket.hpp"
#include "os/process.hpp"
#include "run/children.hpp"
#include "run/environment.hpp"
#include "run/relay.hpp"

namespace unisono::tools {
namespace {

using namespace internal;

constexpr Millis kTimeToTerminate{2000};

// Failures this close together count as simultaneous, and a rank killed by a signal is taken for
// the cause. A killed process can take longer to end than its peers take to notice and exit.
constexpr Millis kSimultaneous{250};

void say(const std::string& text) { std::fputs(("unisono run: " + text + "\n").c_str(), stderr); }

// Raises the soft limit on descriptors to the hard one. Returns the old limit, for the ranks.
rlimit raise_file_limit(const Job& job) {
  constexpr rlim_t kSpare = 24;
  rlimit original{};
  getrlimit(RLIMIT_NOFILE, &original);
  const rlim_t needed = kSpare + (job.ranks * (job.prefix ? 3 : 1));  // the store, and two pipes
  if (original.rlim_max < needed) {
    throw Error(Code::system, fmt::format("run: this needs {} open files, and ulimit -Hn allows {}",
                                          needed, original.rlim_max));
  }
  const rlimit raised{original.rlim_max, original.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  return original;
}

class Supervisor {
 public:
  explicit Supervisor(const Job& job) : job_(job), file_limit_(raise_file_limit(job)) {
    if (job.store.empty()) store_.emplace();
    if (job.store.starts_with("tcp://") && job.node == 0)
      store_.emplace(job.store.substr(6), environment_variable("UNISONO_TOKEN").value_or(""));
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() { signal_all(SIGKILL); }

  // False if the program cannot be run.
  bool start(const sigset_t& rank_mask, Relay& relay) {
    const std::vector<CpuSet> shares = job_.bind ? share_cpus(job_.ranks) : std::vector<CpuSet>();
    const Fd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
    Settings settings = settings_for(job_, store_ ? &*store_ : nullptr);

    for (int local = 0; local < job_.ranks; ++local) {
      const int rank = (job_.node * job_.ranks) + local;
      set_rank(settings, rank, local);
      const std::string prefix = fmt::format("[{}] ", rank);
      const Fd out = job_.prefix ? relay.add(prefix, STDOUT_FILENO) : Fd();
      const Fd err = job_.prefix ? relay.add(prefix, STDERR_FILENO) : Fd();
      const pid_t pid = spawn({job_.command,
                               environment_with(settings),
                               rank_mask,
                               file_limit_,
                               shares.empty() ? nullptr : &shares[local],
                               {rank == 0 ? -1 : nothing.get(), out.get(), err.get()}});
      if (pid < 0) {
        say(fmt::format("cannot run '{}': {}", job_.command[0],
                        std::generic_category().message(-pid)));
        status_ = pid == -ENOENT ? 127 : 126;
        return false;
      }
      running_[pid] = rank;
    }
    return true;
  }

  // Waits for the ranks, and forwards the signals that arrive on `signal_pipe`. Returns false if
  // the pipe closes first.
  bool watch(const Fd& signal_pipe) {
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    const Fd exits(signalfd(-1, &child_signal, SFD_CLOEXEC | SFD_NONBLOCK));
    if (!exits) throw os_error("cannot watch the ranks");

    for (reap(); !running_.empty() && !(termination_ && termination_->expired()); reap()) {
      if (grace_ && grace_->expired() && !termination_) terminate();
      std::array<pollfd, 2> watched{{{signal_pipe.get(), POLLIN, 0}, {exits.get(), POLLIN, 0}}};
      poll_for(watched, grace_ ? Millis(20) : std::chrono::minutes(1));
      signalfd_siginfo ignored{};
      std::ignore = read(exits.get(), &ignored, sizeof(ignored));
      if (watched[0].revents == 0) continue;
      unsigned char signal = 0;
      if (read(signal_pipe.get(), &signal, 1) != 1) return false;
      signal_all(signal);
    }
    return true;
  }

  int status() const { return status_; }

 private:
  void signal_all(int signal) const {
    for (const auto& [pid, rank] : running_) kill(pid, signal);
  }

  void terminate() {
    std::vector<int> ranks;
    ranks.reserve(running_.size());
    for (const auto& [pid, rank] : running_) ranks.push_back(rank);
    std::ranges::sort(ranks);
    say(fmt::format("ending {}, still running after {}", name_ranks(ranks),
                    format_duration(job_.grace)));
    signal_all(SIGTERM);
    termination_.emplace(kTimeToTerminate);
  }

  void reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto ended = running_.extract(pid);
      if (ended && status != 0 && !termination_) note_failure(ended.mapped(), status);
    }
  }

  static std::string name_end(int rank, int status) {
    return WIFSIGNALED(status)
               ? fmt::format("rank {} was ended by signal {} ({})", rank, WTERMSIG(status),
                             strsignal(WTERMSIG(status)))
               : fmt::format("rank {} exited with status {}", rank, WEXITSTATUS(status));
  }

  void note_failure(int rank, int status) {
    if (++failures_ <= job_.max_failures) return say(name_end(rank, status) + "; the others go on");
    // SIGABRT does not count as a kill: it is how a C++ program reports an uncaught error.
    const bool killed = WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT;
    if (grace_ && (killed_ || !killed || grace_->elapsed() > kSimultaneous)) return;
    killed_ = killed;
    status_ = shell_status(status);
    if (!grace_) grace_.emplace(job_.grace);
    say(name_end(rank, status));
  }

  const Job& job_;
  rlimit file_limit_;
  std::optional<TcpStoreServer> store_;
  std::map<pid_t, int> running_;
  int status_ = 0;
  int failures_ = 0;
  bool killed_ = false;
  std::optional<Deadline> grace_;  // from the first failure
  std::optional<Deadline> termination_;
};

}  // namespace

int supervise(const Job& job, const Fd& signal_pipe, const sigset_t& rank_mask) {
  adopt_orphans();
  Relay relay;
  std::thread relaying;
  bool wanted = true;
  int status = 0;
  // The store is closed before the clean-up, which needs descriptors of its own.
  const auto trouble = caught([&] {
    Supervisor supervisor(job);
    if (supervisor.start(rank_mask, relay)) {
      // The relay has its own thread, because the reader of our output may be slow.
      relaying = start_thread("unisono-relay", [&] { caught([&] { relay.run(); }); });
      wanted = supervisor.watch(signal_pipe);
    }
    status = supervisor.status();
  });
  end_all_descendants();
  if (!wanted) _exit(1);
  if (relaying.joinable()) relaying.join();
  if (trouble) throw Error(*trouble);
  return status;
}

}  // namespace unisono::tools
