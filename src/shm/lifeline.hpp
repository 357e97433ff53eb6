// How one process learns that another has died.
//
// A parked thread holds a robust mutex in shared memory, and the kernel marks that mutex when the
// thread ends. Unlike a socket it is not inherited by a forked child, and unlike a pid it means the
// same in every namespace and is never reused. A stopped process still holds it.
#pragma once

#include <pthread.h>

#include <future>
#include <thread>

#include "core/function_ref.hpp"

namespace unisono::internal {

class Lifeline {
 public:
  // Initialises `mutex`, and returns once it is held.
  explicit Lifeline(pthread_mutex_t& mutex);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

  // Calls `on_death` if the holder has died. Only the first to look is told, so it must pass it on.
  static void check(pthread_mutex_t& mutex, FunctionRef<void()> on_death);

 private:
  std::promise<int> held_;
  std::promise<void> release_;
  std::thread keeper_;
};

}  // namespace unisono::internal
