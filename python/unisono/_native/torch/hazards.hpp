// Collectives run in the order issued, but Staging may copy a tensor when a collective is issued,
// and copy it back after the collective has ended. So a new collective first waits for any
// unfinished one that shares memory with it, if either writes to that memory.
#pragma once

#include <list>
#include <mutex>

#include "work.hpp"

namespace unisono::pytorch {

// Thread-safe.
class Hazards {
  using Tensors = std::vector<at::Tensor>;

 public:
  // Records the memory of an async collective that has started.
  void add(const c10::intrusive_ptr<Work>& work, const Tensors& inputs) {
    const std::scoped_lock lock(mutex_);
    entries_.push_back({c10::weak_intrusive_ptr<Work>(work), extents_of(inputs, work->result())});
  }

  void await(const Tensors& inputs, const Tensors& outputs) {
    std::vector<c10::intrusive_ptr<Work>> earlier;
    {
      const std::scoped_lock lock(mutex_);
      entries_.remove_if([](const Entry& entry) { return entry.work.expired(); });
      if (entries_.empty()) return;
      const std::vector<Extent> own = extents_of(inputs, outputs);
      const auto clashes = [&](const Extent& theirs) {
        return std::ranges::any_of(own, [&](const Extent& ours) {
          return (ours.is_written || theirs.is_written) && ours.begin < theirs.end &&
                 theirs.begin < ours.end;
        });
      };
      entries_.remove_if([&](const Entry& entry) {
        if (!std::ranges::any_of(entry.extents, clashes)) return false;
        earlier.push_back(entry.work.lock());
        return true;
      });
    }
    for (const auto& work : earlier) {
      if (work) work->await_end();
    }
  }

 private:
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    bool is_written;
  };

  struct Entry {
    c10::weak_intrusive_ptr<Work> work;
    std::vector<Extent> extents;
  };

  static std::vector<Extent> extents_of(const Tensors& inputs, const Tensors& outputs) {
    std::vector<Extent> extents;
    for (const Tensors* side : {&inputs, &outputs}) {
      for (const at::Tensor& tensor : *side) {
        if (!tensor.is_cpu() || !tensor.has_storage() || tensor.numel() == 0) continue;
        int64_t last = 0;
        for (int64_t axis = 0; axis < tensor.dim(); ++axis)
          last += (tensor.size(axis) - 1) * tensor.stride(axis);
        const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
        extents.push_back({begin, begin + ((last + 1) * tensor.element_size()), side == &outputs});
      }
    }
    return extents;
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace unisono::pytorch
