// How one process learns that another has died.
//
// A parked thread holds a robust mutex in shared memory, and the kernel marks the mutex if the
// thread dies. Unlike a socket, the lock is not inherited by a forked child. Unlike a pid, it means
// the same in every namespace and is never reused. A stopped process still holds the lock, and so
// counts as alive.
#pragma once

#include <pthread.h>

#include <future>
#include <thread>

#include "core/function_ref.hpp"

namespace unisono::internal {

class Lifeline {
 public:
  // Initialises `mutex`, and returns once the parked thread holds it.
  explicit Lifeline(pthread_mutex_t& mutex);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

  // Calls `on_death` if the holder of `mutex` has died. Only the first caller learns of the death,
  // so `on_death` must publish it to the other ranks.
  static void check(pthread_mutex_t& mutex, FunctionRef<void()> on_death);

 private:
  std::promise<int> held_;
  std::promise<void> release_;
  std::thread holder_;
};

}  // namespace unisono::internal
