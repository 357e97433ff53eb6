// Tells a collective that a callback makes from one that the program's own thread makes.
#pragma once

#include <atomic>
#include <cstdint>

namespace unisono::pytorch {

class Group;

// What this thread is in the middle of.
struct Context {
  static Context& current() {
    thread_local Context context;
    return context;
  }

  // Whether the callback was attached after the group's next collective. Ranks on which its own had
  // ended by then have run it after that one, and the other ranks before.
  bool is_late() const {
    return overtaken_at != nullptr && *overtaken_at != 0 && attached_at >= *overtaken_at;
  }

  static inline std::atomic<uint64_t> issued{0};  // how many collectives the process has issued

  const Group* turn = nullptr;  // the group whose queued collective, or its callbacks, it runs
  uint64_t number = 0;          // of that collective, among all that the process has issued
  bool is_waiting = false;      // for a Work, so PyTorch's threads are idle
  bool in_callback = false;
  const std::atomic<uint64_t>* overtaken_at = nullptr;  // the number of the next collective
  uint64_t attached_at = 0;                             // `issued`, when the callback was attached
  bool is_dated = false;
};

// Restores the Context at the end of a scope.
class ContextScope {
 public:
  ContextScope() = default;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() { Context::current() = outer_; }

  Context* operator->() const { return &Context::current(); }

 private:
  Context outer_ = Context::current();
};

}  // namespace unisono::pytorch
