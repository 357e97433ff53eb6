// A backend's interface to symmetric memory. As in SHMEM, the caller names a location in a peer's
// copy of an array by passing the same location in its own copy.
#pragma once

#include <cstdint>
#include <memory>

#include <unisono/symmetric.hpp>

#include "core/streams.hpp"

namespace unisono::internal {

// One rank's handle to a symmetric array. The handle may outlive the backend.
class Allocation {
 public:
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  virtual ~Allocation() = default;

  // Throws `invalid_argument` if there is no such rank.
  virtual void* copy_of(int rank) const = 0;
};

struct Signal {
  uint64_t* word;
  uint64_t value;
  SignalOp op;
};

struct SignalWait {
  bool holds_for(uint64_t seen) const {
    switch (compare) {
        // clang-format off
      case Compare::eq: return seen == value;
      case Compare::ne: return seen != value;
      case Compare::gt: return seen > value;
      case Compare::ge: return seen >= value;
      case Compare::lt: return seen < value;
      case Compare::le: return seen <= value;
        // clang-format on
    }
    return false;
  }

  const uint64_t* word;
  Compare compare;
  uint64_t value;
  int source;
  When when;
};

// The one-sided calls. Their arguments have passed the Checker, but the implementation must check
// that the memory is symmetric.
class OneSided {
 public:
  OneSided() = default;
  OneSided(const OneSided&) = delete;
  OneSided& operator=(const OneSided&) = delete;
  virtual ~OneSided() = default;

  // Whether arrays are device memory, and calls go on a stream.
  virtual bool is_on_device() const = 0;

  // A collective. `refusal` is this rank's argument error, if any: see Call::refusal.
  virtual std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) = 0;

  // The methods below may be called from any thread.
  virtual void put(Buffer remote, ConstBuffer local, const Signal* signal, int target,
                   When when) = 0;
  virtual void get(Buffer local, ConstBuffer remote, int source, When when) = 0;
  virtual uint64_t wait_signal(const SignalWait& wait) = 0;
  virtual void quiet(When when) = 0;
};

}  // namespace unisono::internal
