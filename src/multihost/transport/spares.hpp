// Descriptors that the process holds back, so that a rank that has run out can
// still connect to other hosts and tell them. Thread-safe.
#pragma once

#include <sys/eventfd.h>

#include <mutex>
#include <vector>

#include "core/token.hpp"
#include "net/socket.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {

class Spares {
 public:
  // The process's spares, at their full number.
  static std::shared_ptr<Spares> refilled() {
    auto spares = shared_by_id<Spares>(Token(), [] { return std::make_shared<Spares>(); });
    const std::scoped_lock lock(spares->mutex_);
    while (spares->held_.size() < kCount) {
      Fd spare(eventfd(0, EFD_CLOEXEC));
      if (!spare) throw shortage_error();
      spares->held_.push_back(std::move(spare));
    }
    return spares;
  }

  // Closes one, unless fewer than `keep` would be left.
  bool release(size_t keep) {
    const std::scoped_lock lock(mutex_);
    if (held_.size() <= keep) return false;
    held_.pop_back();
    return true;
  }

 private:
  static constexpr size_t kCount = 10;

  std::mutex mutex_;
  std::vector<Fd> held_;
};

}  // namespace unisono::internal
