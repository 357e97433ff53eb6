// Reductions of your own, as with MPI_Op_create.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include <unisono/export.h>
#include <unisono/types.hpp>

namespace unisono::inline abi3 {

/// Pass it wherever a collective on host memory takes an Op. Move-only.
///
/// The ranks' inputs are combined in the same tree as for any Op, with the lower ranks on the left.
/// So the function need not commute, or even associate, and the result has the same bits at any
/// size and placement. Each block must be whole elements. Pass an array of structs as bytes.
class UNISONO_API Reduction {
 public:
  static constexpr std::size_t max_element_bytes = 512;

  /// Sets `out[i]` to the combination of `left[i]` and `right[i]`, for `count` elements. `out`
  /// overlaps neither. The arrays are aligned as the caller's buffers are, up to 16 bytes.
  ///
  /// It runs on whichever rank and thread reduces that part of the data. So it must do the same on
  /// all ranks, and must not call the library. If it throws, the communicator fails with `aborted`.
  using Combine =
      std::function<void(const void* left, const void* right, void* out, std::size_t count)>;

  /// Ranks whose reductions differ in `name` or `element_bytes` get `mismatch`. Throws
  /// `invalid_argument` for an empty name or function, or a size outside 1 to max_element_bytes.
  /// With a `dtype`, calls refuse buffers of any other type but bytes.
  Reduction(std::string name, std::size_t element_bytes, Combine combine,
            std::optional<DType> dtype = {});
  Reduction(Reduction&& other) noexcept : op_(std::exchange(other.op_, kNone)) {}
  Reduction& operator=(Reduction&& other) noexcept {
    std::swap(op_, other.op_);
    return *this;
  }
  /// Calls that have been made already, async ones too, keep the function until they end.
  ~Reduction();

  /// From a function of two elements, `T combine(const T& left, const T& right)`.
  template <class T, class Function>
    requires std::is_trivially_copyable_v<T> &&
             (alignof(T) <= 16) && std::is_invocable_r_v<T, const Function&, const T&, const T&>
  static Reduction of(std::string name, Function combine) {
    std::optional<DType> dtype;
    if constexpr (Element<T>) dtype = dtype_of<T>;
    return {std::move(name), sizeof(T),
            [combine](const void* __restrict left, const void* __restrict right,
                      void* __restrict out, std::size_t count) {
              for (std::size_t i = 0; i < count; ++i) {
                static_cast<T*>(out)[i] =
                    combine(static_cast<const T*>(left)[i], static_cast<const T*>(right)[i]);
              }
            },
            dtype};
  }

  /// Valid in this process, for as long as the Reduction lives.
  operator Op() const noexcept { return op_; }

 private:
  static constexpr auto kNone = static_cast<Op>(-1);

  Op op_;
};

}  // namespace unisono::inline abi3
