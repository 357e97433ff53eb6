// New tensors for results. The C library often returns large blocks to the kernel, and faulting
// them in again takes longer than the collective. So the latest two are kept, and used again once
// no tensor refers to them.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include <array>
#include <mutex>

namespace unisono::pytorch {

// Thread-safe.
class OutputPool {
 public:
  at::Tensor like(const at::Tensor& tensor) {
    constexpr size_t kLeastKept = 1 << 20;
    if (tensor.nbytes() < kLeastKept)
      return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
    const std::scoped_lock lock(mutex_);
    for (const auto& [storage, data] : kept_) {
      // A storage whose data has moved may be shared with another process.
      if (storage && storage.use_count() == 1 && storage.data() == data &&
          storage.nbytes() == tensor.nbytes())
        return at::empty({0}, tensor.scalar_type()).set_(storage, 0, tensor.sizes());
    }
    at::Tensor fresh = at::empty(tensor.sizes(), tensor.scalar_type());
    kept_ = {kept_[1], {fresh.storage(), fresh.data_ptr()}};
    return fresh;
  }

 private:
  std::mutex mutex_;
  std::array<std::pair<c10::Storage, const void*>, 2> kept_;
};

}  // namespace unisono::pytorch
