// Device memory of which every rank has a copy, and can address every other rank's copy.
#pragma once

#include <memory>
#include <vector>

#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"

namespace unisono::internal {

// The destructor waits for no rank. A peer that may still write to this rank's copy holds a
// mapping, which keeps that copy alive.
class PeerMemory {
 public:
  // A collective. The device's CUDA context must be current. The copies start as zeros.
  PeerMemory(const Steps& steps, const Device& device, size_t bytes);

  std::byte* of(int rank) const { return addresses_[rank]; }
  int ranks() const { return static_cast<int>(addresses_.size()); }

 private:
  struct Copy;

  std::vector<std::shared_ptr<Copy>> copies_;  // of the ranks in this process, this rank's first
  Resources imports_;
  std::vector<std::byte*> addresses_;
};

}  // namespace unisono::internal
