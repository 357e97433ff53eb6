// Views of the caller's memory. They own nothing and may have any alignment.
#pragma once

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <ranges>
#include <string>
#include <type_traits>

#include <unisono/error.hpp>
#include <unisono/types.hpp>

namespace unisono::inline abi3 {

/// `count()` elements of one DType. Use it as Buffer or ConstBuffer.
template <class Void>
class BasicBuffer {
 public:
  /// No elements: for an argument that this rank does not use.
  constexpr BasicBuffer() noexcept = default;

  constexpr BasicBuffer(Void* data, std::size_t count, DType dtype) noexcept
      : data_(data), count_(count), dtype_(dtype) {}

  template <Element T>
    requires std::convertible_to<T*, Void*>
  constexpr BasicBuffer(T* data, std::size_t count) noexcept
      : BasicBuffer(data, count, dtype_of<T>) {}

  /// From a vector, array or span. A temporary container does not convert: it would dangle.
  template <std::ranges::contiguous_range R>
    requires std::ranges::borrowed_range<R> && std::ranges::sized_range<R> &&
             Element<std::ranges::range_value_t<R>> &&
             std::convertible_to<std::add_pointer_t<std::ranges::range_reference_t<R>>, Void*>
  constexpr BasicBuffer(R&& range) noexcept
      : BasicBuffer(std::ranges::data(range), std::ranges::size(range)) {}

  /// From Buffer to ConstBuffer.
  template <std::same_as<void> Other>
    requires std::is_const_v<Void>
  constexpr BasicBuffer(const BasicBuffer<Other>& other) noexcept
      : BasicBuffer(other.data(), other.count(), other.dtype()) {}

  constexpr Void* data() const noexcept { return data_; }
  constexpr std::size_t count() const noexcept { return count_; }
  constexpr DType dtype() const noexcept { return dtype_; }
  constexpr std::size_t bytes() const noexcept { return count_ * size_of(dtype_); }

  /// The `count` elements from element `offset`. Throws `invalid_argument` past the end.
  BasicBuffer slice(std::size_t offset, std::size_t count) const {
    if (offset > count_ || count > count_ - offset) {
      throw Error(Code::invalid_argument, "slice: " + std::to_string(count) +
                                              " elements from offset " + std::to_string(offset) +
                                              " do not fit a buffer of " + std::to_string(count_));
    }
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    return {static_cast<Byte*>(data_) + (offset * size_of(dtype_)), count, dtype_};
  }

 private:
  Void* data_ = nullptr;
  std::size_t count_ = 0;
  DType dtype_ = DType::u8;
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

/// One buffer for each rank, taken from any random-access range whose elements convert to a buffer.
/// Use this type only as a parameter: it refers to the range, and the collective copies the list
/// when it is called. A temporary range that owns its blocks does not convert, since the buffers
/// would dangle.
template <class B>
class BasicBufferList {
 public:
  template <class R>
    requires std::ranges::random_access_range<R> && std::ranges::sized_range<R> &&
                 std::convertible_to<std::ranges::range_reference_t<R>, B> &&
                 (std::ranges::borrowed_range<R> || std::ranges::view<R> ||
                  std::convertible_to<std::ranges::range_value_t<R>, B>)
  BasicBufferList(R&& range) noexcept
      : range_(std::addressof(range)), size_(std::ranges::size(range)), at_(&at<R>) {}

  std::size_t size() const noexcept { return size_; }
  B operator[](std::size_t index) const { return at_(range_, index); }

 private:
  template <class R>
  static B at(const void* erased, std::size_t index) {
    auto& range = *static_cast<std::remove_reference_t<R>*>(const_cast<void*>(erased));
    return std::ranges::begin(range)[static_cast<std::ranges::range_difference_t<R>>(index)];
  }

  const void* range_;
  std::size_t size_;
  B (*at_)(const void*, std::size_t);
};

using BufferList = BasicBufferList<Buffer>;
using ConstBufferList = BasicBufferList<ConstBuffer>;

}  // namespace unisono::inline abi3
