// Running part of a test in another process.
#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <atomic>
#include <functional>
#include <new>

#include "os/handles.hpp"

namespace unisono::test {

// A forked process. Its failed expectations fail the test when it is joined, even if it was killed.
// Under AddressSanitizer, so does memory that it has leaked when `body` returns, unless its parent
// had several threads.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  Child& operator=(Child&&) = delete;
  ~Child() { join(); }

  pid_t pid() const { return pid_; }
  bool has_ended() const;
  bool is_stopped() const;

  // Expects the child to exit with 0, or to be ended by kill(), kill_child() or die(). Any other
  // SIGKILL, such as the out-of-memory killer's, fails the test.
  void join();
  // Kills the child if it still runs, and joins it.
  void kill();

 private:
  pid_t pid_;
};

// Sends SIGKILL to a Child, from any process of the test.
void kill_child(pid_t pid);

// Ends the calling Child by SIGKILL.
[[noreturn]] void die();

// A zeroed T that children share with their parent.
template <class T>
class Shared {
 public:
  Shared() : mapping_(internal::create_memfd(sizeof(T)), sizeof(T)) {}

  T& operator*() const { return *reinterpret_cast<T*>(mapping_.data()); }
  T* operator->() const { return &**this; }

 private:
  internal::Mapping mapping_;
};

// Fails the test if `holds` is not true within a minute.
void eventually(const std::function<bool()>& holds);

// A counter that threads and processes can wait for, independent of any communicator.
class Gate {
 public:
  void open() const { ++*count_; }
  bool is_open() const { return *count_ != 0; }
  void await(int opens = 1) const {
    eventually([&] { return *count_ >= opens; });
  }

 private:
  Shared<std::atomic<int>> count_;
};

// A barrier that is independent of any communicator, for use just before injecting a fault. A
// collective will not do there: one rank may leave it while another is still inside, and the fault
// would then fail the slower rank's call.
class StartingLine {
 public:
  void await(int ranks) const {
    const int race = state_->races;
    if (++state_->waiting < ranks) return eventually([&] { return state_->races != race; });
    state_->waiting = 0;
    ++state_->races;
  }

 private:
  struct State {
    std::atomic<int> waiting;
    std::atomic<int> races;
  };

  Shared<State> state_;
};

}  // namespace unisono::test
