// Entering Python from the library's threads.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "../unisono/_native/interpreter.hpp"

namespace unisono::python {

// Holds the GIL, unless the interpreter is about to end. Python unwinds a thread that asks for the
// GIL after that, which would abort the process.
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

  // Admits no more, and waits for those under way.
  static void end_all(double patience_in_seconds) {
    const std::chrono::duration<double> patience(patience_in_seconds);
    const auto limit = std::chrono::steady_clock::now() + patience;
    ended_ = true;
    const WithoutGil released;
    while (under_way_ > 0 && std::chrono::steady_clock::now() < limit)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

  // In a forked child, which lacks the threads that were counted.
  static void forget_all() { under_way_ = 0; }

 private:
  static inline std::atomic<int> under_way_ = 0;
  static inline std::atomic<bool> ended_ = false;
  std::optional<nanobind::gil_scoped_acquire> gil_;
};

}  // namespace unisono::python
