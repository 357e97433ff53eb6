// A workspace on each rank's device, and this rank's way to all of them.
#pragma once

#include <memory>
#include <vector>

#include <unisono/cuda_arguments.hpp>

#include "base/steps.hpp"
#include "cuda/driver/driver.hpp"

namespace unisono::internal {

class Workspaces {
 public:
  // A collective. `stream` serves to clear ours.
  Workspaces(const Steps& steps, const Device& device, size_t bytes, CUstream stream);

  cuda::Workspace* of(int rank) const {
    return reinterpret_cast<cuda::Workspace*>(addresses_[rank]);
  }

 private:
  struct Block;
  struct Card;

  CUdeviceptr reach_thread(const Card& card);
  CUdeviceptr reach_process(const Card& card);

  Device device_;
  std::vector<std::shared_ptr<Block>> blocks_;  // ours, and those of this process that we write to
  Resources imports_;
  std::vector<CUdeviceptr> addresses_;
};

}  // namespace unisono::internal
