// One rank's handle to a symmetric array in device memory. All GPU backends use it.
#pragma once

#include <memory>
#include <vector>

#include "core/checker.hpp"
#include "core/errors.hpp"
#include "core/one_sided.hpp"

namespace unisono::internal {

class DeviceArray final : public Allocation {
 public:
  // `copies` has each rank's address of the array, or null where this GPU cannot address that copy.
  DeviceArray(std::shared_ptr<const void> owner, std::vector<void*> copies)
      : owner_(std::move(owner)), copies_(std::move(copies)) {}

  void* copy_of(int rank) const override {
    check_rank("rank", rank, static_cast<int>(copies_.size()));
    if (copies_[rank] != nullptr) return copies_[rank];
    throw Error(Code::unsupported,
                fmt::format("this GPU cannot address the memory of rank {}. Use a collective, or "
                            "on nvshmem put and get",
                            rank));
  }

 private:
  std::shared_ptr<const void> owner_;
  std::vector<void*> copies_;
};

inline bool lies_within(ConstBuffer buffer, ConstBytes array) {
  const size_t offset =
      reinterpret_cast<uintptr_t>(buffer.data()) - reinterpret_cast<uintptr_t>(array.data());
  return offset <= array.size() && buffer.bytes() <= array.size() - offset;
}

}  // namespace unisono::internal
