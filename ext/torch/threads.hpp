// Lends PyTorch's intra-op threads to large calls.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "work.hpp"

namespace unisono::pytorch {

// For Options::parallel_for. A queued call that nobody waits for gets no threads, because they are
// busy with the work that the call overlaps.
//
// at::parallel_for is inline, and would need this file to be built with PyTorch's own OpenMP. A
// TensorIterator reaches the same threads through compiled code.
inline void lend_threads(int count, const std::function<void(int)>& task) {
  std::vector<int> tasks(count);
  std::iota(tasks.begin(), tasks.end(), 0);
  const Context& context = Context::current();
  if (context.in_callback || (context.turn != nullptr && !context.is_waiting))
    return void(std::ranges::for_each(tasks, std::cref(task)));
  const at::Tensor numbers = at::from_blob(tasks.data(), {count}, at::kInt);
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(
      [&](char** data, const int64_t* strides, int64_t length) {
        for (int64_t at = 0; at < length; ++at)
          task(*reinterpret_cast<const int*>(data[0] + (at * strides[0])));
      },
      /*grain_size=*/1);
}

}  // namespace unisono::pytorch
