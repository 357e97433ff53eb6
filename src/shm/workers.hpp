// Copies and reductions that use the threads which the caller has lent, if they are large enough.
#pragma once

#include <functional>

#include <unisono/options.hpp>

#include "core/call.hpp"
#include "core/function_ref.hpp"
#include "os/cpu.hpp"
#include "reduce/custom.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {

class Workers {
 public:
  Workers() = default;
  // `options` must outlive the Workers. `cores` is how many the rank has to itself.
  Workers(const Options& options, int cores)
      : options_(&options),
        cores_(cores),
        from_bytes_(options.parallel_for && cores > 1 ? 2 * kLeastTaskBytes : SIZE_MAX) {}

  // How many tasks may run at once.
  size_t count() const { return from_bytes_ != SIZE_MAX ? cores_ : 1; }

  // As the functions of the same names in reduce.hpp.

  void copy(ConstBytes from, std::byte* to, Caching caching = Caching::cached) const {
    if (from.size() < from_bytes_) [[likely]] {
      return internal::copy(from, to, caching);
    }
    divide(from.size(), [&](size_t offset, size_t bytes) {
      internal::copy(from.subspan(offset, bytes), to + offset, caching);
    });
  }

  // A custom op may throw, which a lent thread's task must not, so it runs on this thread alone.
  void reduce(const Call& call, std::span<const std::byte* const> sources,
              std::span<const Destination> destinations, size_t bytes) const {
    if (call.custom != nullptr) [[unlikely]] {
      return reduce_custom(*call.custom, {}, sources, 0, destinations, bytes);
    }
    reduce(call.dtype, call.op, sources, destinations, bytes);
  }

  void reduce(DType dtype, Op op, std::span<const std::byte* const> sources,
              std::span<const Destination> destinations, size_t bytes) const {
    if (bytes < from_bytes_) [[likely]] {
      return internal::reduce(dtype, op, sources, destinations, count_of(bytes, dtype));
    }
    divide(bytes, [&](size_t offset, size_t part) {
      internal::reduce(dtype, op, sources, destinations, count_of(part, dtype), offset);
    });
  }

 private:
  // A thread pool takes a microsecond or two to start and end a loop.
  static constexpr size_t kLeastTaskBytes = 48 << 10;

  [[gnu::noinline]] void divide(size_t bytes, FunctionRef<void(size_t, size_t)> work) const {
    const size_t tasks = std::min<size_t>(cores_, bytes / kLeastTaskBytes);
    const auto start = [&](size_t task) {
      return task == tasks ? bytes : bytes / tasks / kLinePair * kLinePair * task;
    };
    const auto run = [&](int task) { work(start(task), start(task + 1) - start(task)); };
    options_->parallel_for(static_cast<int>(tasks), std::cref(run));
  }

  const Options* options_ = nullptr;
  int cores_ = 1;
  size_t from_bytes_ = SIZE_MAX;
};

}  // namespace unisono::internal
