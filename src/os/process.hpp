// Coping with the forks and signals of the program that the library runs in.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "core/token.hpp"

namespace unisono::internal {

// Lets an object detect that it is a copy in a forked child. Such a copy has lost its threads, may
// hold locked mutexes and shares memory with the original, so it must be neither used nor
// destroyed.
class ForkGuard {
 public:
  ForkGuard();

  // Relaxed: the count changes only in a child that still has a single thread.
  bool inherited() const { return forks_.load(std::memory_order_relaxed) != born_; }

  void throw_if_inherited() const {
    if (inherited()) [[unlikely]] {
      throw_inherited();
    }
  }

 private:
  [[noreturn]] static void throw_inherited();

  static inline std::atomic<unsigned> forks_{0};
  unsigned born_;
};

// The process's one T, made at first use and never destroyed. A forked child gets a new one.
template <class T>
T& per_process() {
  struct Instance {
    ForkGuard guard;
    T value;
    Instance* parents = nullptr;  // keeps the parent's instance reachable for leak checkers
  };
  static std::atomic<Instance*> current{nullptr};
  Instance* seen = current.load();
  while (seen == nullptr || seen->guard.inherited()) {
    auto fresh = std::make_unique<Instance>();
    fresh->parents = seen;
    if (current.compare_exchange_strong(seen, fresh.get())) seen = fresh.release();
  }
  return seen->value;
}

// Deliberately leaks an object that a forked child has inherited, so that its destructor never
// runs.
template <class T>
void abandon(std::unique_ptr<T>& inherited) noexcept {
  static std::atomic<const void*> last{nullptr};
  last = inherited.release();
}

// A token that is equal for two threads exactly if they share an address space. A pid would not do,
// because pids repeat across namespaces.
const Token& process_identity();

// A process as it sees itself, by which `unisono inspect` finds it in /proc.
struct ProcessId {
  static ProcessId own();
  // Of the process at /proc/`entry`, whose pid in its own namespace is `pid`.
  static ProcessId of(const std::string& entry, int pid);
  auto operator<=>(const ProcessId&) const = default;

  int32_t pid;             // 0 for none
  uint32_t pid_namespace;  // its inode, or 0 if that cannot be read
};

// Starts a thread that blocks all signals except faults, so that it never takes a signal meant for
// the program.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace unisono::internal
