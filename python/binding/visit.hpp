// Entering Python from the library's threads.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "../../ext/interpreter.hpp"

namespace unisono::python {

// Holds the GIL for one entry into Python, unless the interpreter is about to shut down: check
// is_admitted(). Python unwinds a thread that asks for the GIL during shutdown, which would abort
// the process.
class Visit {
 public:
  Visit() {
    ++under_way_;
    if (!ended_) gil_.emplace();
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    gil_.reset();
    --under_way_;
  }

  bool is_admitted() const { return gil_.has_value(); }

  // Refuses all later visits, and waits up to `grace_seconds` for those under way.
  static void end_all(double grace_seconds) {
    const std::chrono::duration<double> grace(grace_seconds);
    const auto limit = std::chrono::steady_clock::now() + grace;
    ended_ = true;
    const WithoutGil released;
    while (under_way_ > 0 && std::chrono::steady_clock::now() < limit)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

  // Call this in a forked child, where the threads that were counted do not exist.
  static void forget_all() { under_way_ = 0; }

 private:
  static inline std::atomic<int> under_way_ = 0;
  static inline std::atomic<bool> ended_ = false;
  std::optional<nanobind::gil_scoped_acquire> gil_;
};

}  // namespace unisono::python
