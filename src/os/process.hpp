// Living in someone else's process: its forks and its signals.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "core/token.hpp"

namespace unisono::internal {

// Tells an object that it is a forked child's copy. Such a copy has no threads, may hold locked
// mutexes and shares memory with the parent's, so it must be neither used nor destroyed.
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
    Instance* parents = nullptr;  // keeps the parent's reachable, for leak checkers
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

// Lets go of a forked child's copy without destroying it.
template <class T>
void abandon(std::unique_ptr<T>& inherited) noexcept {
  static std::atomic<const void*> last{nullptr};
  last = inherited.release();
}

// Equal for two threads exactly if they share an address space. Pids repeat across namespaces.
const Token& process_identity();

// Starts a thread with all signals blocked, so that it never takes one meant for the program.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace unisono::internal
