// How one process learns that another has died.
//
// A parked thread holds a robust mutex in shared memory, and the kernel marks the mutex if the
// thread dies. Unlike a socket, the lock is not inherited by a forked child. Unlike a pid, it means
// the same in every namespace and is never reused. A stopped process still holds the lock, and so
// counts as alive.
#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include <future>
#include <thread>

namespace unisono::internal {

class Lifeline {
 public:
  // Initialises `mutex`, and returns once the parked thread holds it.
  explicit Lifeline(pthread_mutex_t& mutex);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

  // Reads the mutex's futex word. Trying the lock would not do: if the thread that tries is killed,
  // the kernel marks the mutex whenever the holder has the same id in its own pid namespace.
  static bool has_died(const pthread_mutex_t& mutex) {
    return (__atomic_load_n(&mutex.__data.__lock, __ATOMIC_SEQ_CST) & FUTEX_OWNER_DIED) != 0;
  }

 private:
  std::promise<int> held_;
  std::promise<void> release_;
  std::thread holder_;
};

}  // namespace unisono::internal
