// Memory on each rank's device, bound to one multicast object.
#pragma once

#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"

namespace unisono::internal {

class Multicast {
 public:
  // A collective. Each rank needs a device of its own.
  Multicast(const Steps& steps, const Device& device, size_t bytes);

  // This rank's memory, and the address that stands for everyone's.
  void* own() const { return own_; }
  void* all() const { return all_; }

  // After a failure, a late peer may still use our memory.
  void keep_for_good() { resources_.keep_for_good(); }

 private:
  Resources resources_;
  void* own_ = nullptr;
  void* all_ = nullptr;
};

}  // namespace unisono::internal
