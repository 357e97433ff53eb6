// Allocates one rank's symmetric arrays in device memory, and finds the array that a buffer lies
// in.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"
#include "cuda/kernel_call.hpp"

namespace unisono::internal {

// Thread-safe.
class SymmetricArrays {
 public:
  // A collective.
  std::unique_ptr<Allocation> allocate(const Steps& steps, const Device& device, size_t bytes);

  // Locates the call's buffers in the arrays. Returns nullopt if the direct kernel cannot run the
  // call.
  std::optional<SymmetricBuffers> find(const Call& call) const;

 private:
  struct Array;

  std::optional<SymmetricPlace> find(ConstBuffer buffer) const;

  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<const Array>> arrays_;
  uint64_t made_ = 0;
};

}  // namespace unisono::internal
