// Memory on each rank's device, bound to one multicast object.
#pragma once

#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"

namespace unisono::internal {

class Multicast {
 public:
  // A collective. Each rank needs a device of its own.
  Multicast(const Steps& steps, const Device& device, size_t bytes);

  // own() is this rank's memory. all() is the multicast address, which stands for every rank's.
  void* own() const { return own_; }
  void* all() const { return all_; }

  // Keeps the memory until the process ends. After a failure, a late peer may still use it.
  void leak() { resources_.leak(); }

 private:
  Resources resources_;
  void* own_ = nullptr;
  void* all_ = nullptr;
};

}  // namespace unisono::internal
