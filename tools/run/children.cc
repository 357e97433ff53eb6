#include "run/children.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>

#include "core/backoff.hpp"
#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "os/ancestry.hpp"

namespace unisono::tools {
namespace {

using namespace internal;

std::vector<char*> as_pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& string : strings) pointers.push_back(const_cast<char*>(string.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

std::map<pid_t, std::string> list_descendants() {
  std::multimap<pid_t, std::pair<pid_t, std::string>> by_parent;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    // "pid (name) state parent ...", where the name may hold anything.
    const std::string stat = read_process_file(entry.path().filename(), "stat");
    pid_t pid = 0;
    pid_t parent = 0;
    char state = 0;
    std::istringstream(stat) >> pid;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
    const size_t name = stat.find('(') + 1;
    if (pid > 0) by_parent.insert({parent, {pid, stat.substr(name, stat.rfind(')') - name)}});
  }
  std::map<pid_t, std::string> found;
  for (std::vector<pid_t> parents{getpid()}; !parents.empty();) {
    auto child = by_parent.extract(parents.back());
    child ? parents.push_back(found.insert(child.mapped()).first->first) : parents.pop_back();
  }
  return found;
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw os_error("cannot create a pipe");
  reader = Fd(ends[0]);
  writer = Fd(ends[1]);
}

pid_t spawn(const ChildPlan& plan) {
  const std::vector<char*> arguments = as_pointers(plan.command);
  const std::vector<char*> environment = as_pointers(plan.environment);
  const pid_t parent = getpid();
  Pipe trouble;
  const pid_t child = fork();
  if (child < 0) throw os_error("cannot start a process");
  if (child == 0) {
    // We have other threads, so nothing here may allocate or lock.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    if (plan.cpus != nullptr) plan.cpus->bind();
    for (int stream = 0; stream < 3; ++stream) {
      if (plan.streams[stream] >= 0) dup2(plan.streams[stream], stream);
    }
    setrlimit(RLIMIT_NOFILE, &plan.file_limit);
    pthread_sigmask(SIG_SETMASK, &plan.signal_mask, nullptr);
    execvpe(arguments[0], arguments.data(), environment.data());
    const int number = errno;
    _exit(write(trouble.writer.get(), &number, sizeof(number)) > 0 ? 1 : 2);
  }
  trouble.writer = {};
  int number = 0;
  return read(trouble.reader.get(), &number, sizeof(number)) > 0 ? -number : child;
}

void adopt_orphans() {
  std::signal(SIGCHLD, SIG_DFL);  // if ignored, children would vanish without a status
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) throw os_error("cannot become a subreaper");
}

void end_all_descendants() {
  // A process that is stuck in the kernel, or that has changed its user, cannot be made to end.
  const Deadline deadline(std::chrono::seconds(30));
  for (Backoff backoff; !deadline.expired(); backoff.pause()) {
    pid_t reaped = 1;
    while (reaped > 0) reaped = waitpid(-1, nullptr, WNOHANG);
    if (reaped < 0) return;
    for (const auto& [child, name] : list_descendants()) kill(child, SIGKILL);
  }
}

int shell_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

}  // namespace unisono::tools
