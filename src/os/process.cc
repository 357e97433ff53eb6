// Fork detection, the identity of the process, and starting threads with signals blocked.
#include "os/process.hpp"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <system_error>

#include "core/errors.hpp"

namespace unisono::internal {
namespace {

class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    // A fault in a library thread, on a bad buffer say, must still reach the program's handler.
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

ForkGuard::ForkGuard() {
  static const int status = pthread_atfork(nullptr, nullptr, [] { ++forks_; });
  if (status != 0) throw os_error("cannot watch for forks", status);
  born_ = forks_.load();
}

void ForkGuard::throw_inherited() {
  throw Error(Code::invalid_argument,
              "this handle was inherited through fork() and works only in the parent. Connect "
              "after forking");
}

const Token& process_identity() {
  struct Identity {
    Token token = random_token();
  };
  return per_process<Identity>().token;
}

ProcessId ProcessId::own() { return of("self", getpid()); }

ProcessId ProcessId::of(const std::string& entry, int pid) {
  struct stat status{};
  stat(("/proc/" + entry + "/ns/pid").c_str(), &status);
  return {pid, static_cast<uint32_t>(status.st_ino)};
}

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw os_error("cannot start a thread", error.code().value());
  }
}

}  // namespace unisono::internal
