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

#include "bootstrap/job_key.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "elastic/admission.hpp"
#include "net/interface.hpp"
#include "net/socket.hpp"
#include "os/process.hpp"
#include "run/bystander.hpp"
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

// Whether the user means the job to end by this signal. Under nohup, a hang-up means nothing.
bool ends_the_job(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return signal != SIGUSR1 && signal != SIGUSR2 && action.sa_handler != SIG_IGN;
}

// Raises the soft limit on descriptors to the hard one. Returns the old limit, for the ranks.
rlimit raise_file_limit(const Job& job) {
  constexpr rlim_t kSpare = 28;
  rlimit original{};
  getrlimit(RLIMIT_NOFILE, &original);
  // The store, and two pipes. For a restart, both ends of those stay open.
  const rlim_t needed = kSpare + (job.ranks * (!job.prefix ? 1 : job.max_restarts != 0 ? 5 : 3));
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
  Supervisor(const Job& job, const sigset_t& rank_mask)
      : job_(job), rank_mask_(rank_mask), file_limit_(raise_file_limit(job)), slots_(job.ranks) {
    if (job.store.empty()) store_.emplace("127.0.0.1:0", user_token());
    if (!job.store.starts_with("tcp://") || job.node != 0) return;
    // The other nodes may know this one by another name, or by an address that NAT translates.
    Address own = Address::parse(job.store.substr(6));
    if (job.nodes > 1 && !Offer::is_named()) own.host = kEveryAddress;
    store_.emplace(own.to_string(), store_token());
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() { signal_all(SIGKILL); }

  // False if the program cannot be run.
  bool start(Relay& relay) {
    if (job_.bind) shares_ = share_cpus(job_.ranks);
    settings_ = settings_for(job_, store_ ? &*store_ : nullptr);
    for (int local = 0; local < job_.ranks; ++local) {
      const int rank = (job_.node * job_.ranks) + local;
      const std::string prefix = fmt::format("[{}] ", rank);
      if (job_.prefix)
        slots_[local] = {relay.add(prefix, STDOUT_FILENO), relay.add(prefix, STDERR_FILENO)};
      if (const int error = start_rank(rank); error != 0) {
        status_ = error == ENOENT ? 127 : 126;
        return false;
      }
      if (job_.max_restarts == 0) slots_[local] = {};
    }
    return true;
  }

  // Waits for the ranks, and forwards the signals that arrive on `signal_pipe`. Returns false if
  // the pipe closes first.
  bool watch(const Fd& signal_pipe) {
    for (reap(); !running_.empty() && !(termination_ && termination_->expired()); reap()) {
      if (grace_ && grace_->expired() && !termination_) terminate();
      if (!termination_ && do_all_wait_to_join()) end_replacements();
      const bool is_alert = grace_ || termination_ || are_all_restarted();
      if (!nap(signal_pipe, is_alert ? Millis(20) : std::chrono::minutes(1))) return false;
    }
    signal_all(SIGKILL);
    bystander_.reset();
    is_signalled_ = false;
    return await_leftovers(signal_pipe);
  }

  int status() const { return status_; }

 private:
  // What a rank keeps when it is restarted.
  struct Slot {
    Fd out = {};
    Fd err = {};
    int restarts = 0;
  };

  // Sleeps until a child ends or a signal comes. Returns false if the pipe has closed.
  bool nap(const Fd& signal_pipe, Millis longest) {
    std::array<pollfd, 2> watched{{{signal_pipe.get(), POLLIN, 0}, {exits_.get(), POLLIN, 0}}};
    poll_for(watched, longest);
    signalfd_siginfo ignored{};
    std::ignore = read(exits_.get(), &ignored, sizeof(ignored));
    if (watched[0].revents == 0) return true;
    Forwarded message{};
    if (read(signal_pipe.get(), &message, sizeof(message)) <= 0) return false;
    is_signalled_ |= ends_the_job(message.signal);
    const bool went_to_group =
        (bystander_ && bystander_->has_got(message.signal)) || message.is_typed;
    for (const auto& [pid, rank] : running_) {
      if (!went_to_group || getpgid(pid) != getpgrp()) kill(pid, message.signal);
    }
    return true;
  }

  // A rank may have left work running, such as the copy of a checkpoint. Helpers that only follow
  // their rank end at once, and are not worth a word. A further signal ends the wait.
  bool await_leftovers(const Fd& signal_pipe) {
    const auto wait = [&](Millis time) {
      for (const Deadline deadline(time); reap() && !deadline.expired() && !is_signalled_;) {
        if (!nap(signal_pipe, std::max(time - deadline.elapsed(), Millis(1)))) return false;
      }
      return true;
    };
    const auto names = [] {
      std::string text;
      for (const auto& [pid, name] : list_descendants())
        text += fmt::format("{}{} (pid {})", text.empty() ? "" : ", ", quote(name, 80), pid);
      return text;
    };
    const Millis silent = std::min(job_.grace, kSimultaneous);
    if (!wait(silent)) return false;
    if (reap()) say(fmt::format("waiting for what the ranks left running: {}", names()));
    if (!wait(job_.grace - silent)) return false;
    if (!reap()) return true;
    say(fmt::format(
        "ending {}{}", names(),
        std::exchange(is_signalled_, false) ? "" : ". To allow more time, raise --grace"));
    if (status_ == 0) status_ = 1;
    for (const auto& [pid, name] : list_descendants()) kill(pid, SIGTERM);
    return wait(kTimeToTerminate);
  }

  static Fd watch_exits() {
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    Fd exits(signalfd(-1, &child_signal, SFD_CLOEXEC | SFD_NONBLOCK));
    if (!exits) throw os_error("cannot watch the ranks");
    return exits;
  }

  // Returns the errno if the program cannot be run.
  int start_rank(int rank) {
    const int local = rank % job_.ranks;
    const Slot& slot = slots_[local];
    const Fd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
    set_rank(settings_, rank, local, slot.restarts);
    const pid_t pid = spawn({job_.command,
                             environment_with(settings_),
                             rank_mask_,
                             file_limit_,
                             shares_.empty() ? nullptr : &shares_[local],
                             {rank == 0 ? -1 : nothing.get(), slot.out.get(), slot.err.get()}});
    if (pid < 0) {
      say(fmt::format("cannot run '{}': {}", job_.command[0],
                      std::generic_category().message(-pid)));
      return -pid;
    }
    running_[pid] = rank;
    return 0;
  }

  // A rank is not restarted if the job is ending, or if there is nobody left for it to join.
  bool restart(int rank, int status) {
    // A signal to the whole group may have ended the rank before it came through the pipe.
    sigset_t pending;
    sigpending(&pending);
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM})
      is_signalled_ |= sigismember(&pending, signal) == 1 && ends_the_job(signal);
    if (restarts_ == job_.max_restarts || has_finished_ || is_signalled_ || grace_ ||
        (running_.empty() && job_.nodes == 1))
      return false;
    say(name_end(rank, status) + "; starting it again");
    ++restarts_;
    restarted_status_ = shell_status(status);
    ++slots_[rank % job_.ranks].restarts;
    return start_rank(rank) == 0;
  }

  bool are_all_restarted() const {
    return std::ranges::all_of(running_, [&](const auto& entry) {
      return slots_[entry.second % job_.ranks].restarts != 0;
    });
  }

  // On several nodes, the members may be elsewhere.
  bool do_all_wait_to_join() const {
    if (!store_ || job_.nodes > 1 || !are_all_restarted()) return false;
    const std::shared_ptr<Store> client = tcp_store(store_->address(), store_->token());
    return std::ranges::all_of(running_, [&](const auto& entry) {
      std::optional<std::string> mark;
      caught([&] { mark = client->get(waiting_key(entry.second), Millis(0)); });
      return mark == std::to_string(slots_[entry.second].restarts);
    });
  }

  void end_replacements() {
    say("ending the restarted ranks, which have no group left to join");
    if (!has_finished_ && status_ == 0) status_ = restarted_status_;
    signal_all(SIGTERM);
    termination_.emplace(kTimeToTerminate);
  }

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

  // Returns whether any child is left.
  bool reap() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
      const auto ended = running_.extract(pid);
      if (!ended && !bystander_ && status != 0 && status_ == 0)
        say(fmt::format("process {}, which a rank left running, ended with status {}", pid,
                        shell_status(status)));
      if (!ended || termination_) continue;
      has_finished_ |= status == 0;
      if (status != 0 && !restart(ended.mapped(), status)) note_failure(ended.mapped(), status);
    }
    return pid == 0;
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
  sigset_t rank_mask_;
  rlimit file_limit_;
  std::optional<Bystander> bystander_{std::in_place};
  Fd exits_ = watch_exits();
  std::vector<Slot> slots_;  // by local rank
  std::vector<CpuSet> shares_;
  Settings settings_;
  std::optional<TcpStoreServer> store_;
  std::map<pid_t, int> running_;
  int status_ = 0;
  int failures_ = 0;
  int restarts_ = 0;
  int restarted_status_ = 0;   // of the latest failure that led to a restart
  bool has_finished_ = false;  // some rank
  bool is_signalled_ = false;  // by the user, to end the job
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
    Supervisor supervisor(job, rank_mask);
    if (supervisor.start(relay)) {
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
