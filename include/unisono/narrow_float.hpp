// Element types for the floats that C++20 lacks.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include <unisono/types.hpp>

namespace unisono::inline abi3 {

/// A float of 8 or 16 bits, for storage. Conversion rounds to nearest even. A value too large
/// becomes infinity, or NaN in a format that has no infinity.
template <int kExponentBits, int kMantissaBits, bool kHasInfinity>
struct NarrowFloat {
  using Bits = std::conditional_t<(kExponentBits + kMantissaBits < 8), std::uint8_t, std::uint16_t>;

  Bits bits;

  NarrowFloat() = default;

  constexpr explicit NarrowFloat(float value) noexcept {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    bits = static_cast<Bits>((wide >> 31 != 0 ? kSign : 0) | narrow(wide & 0x7fffffffU));
  }

  constexpr operator float() const noexcept {
    return std::bit_cast<float>(((bits & kSign) != 0 ? 1U << 31 : 0) | widen(bits & kNan));
  }

 private:
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr int kRebias = 128 - (1 << (kExponentBits - 1));
  static constexpr std::uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  static constexpr std::uint32_t kNan = kSign - 1;
  static constexpr std::uint32_t kOverflow = kHasInfinity ? kSign - (1U << kMantissaBits) : kNan;
  static constexpr std::uint32_t kWideInfinity = 0x7f800000U;

  static constexpr std::uint32_t narrow(std::uint32_t wide) noexcept {
    if (wide > kWideInfinity) return kNan;
    const int wide_exponent = std::max(static_cast<int>(wide >> 23), 1);
    const int exponent = std::max(wide_exponent - kRebias, 1);
    const int dropped = std::min(kDropped + exponent - (wide_exponent - kRebias), 25);
    const std::uint32_t significand = wide - (static_cast<std::uint32_t>(wide_exponent - 1) << 23);
    const std::uint32_t nudge = (1U << (dropped - 1)) - 1 + ((significand >> dropped) & 1);
    const auto base = static_cast<std::uint32_t>(exponent - 1) << kMantissaBits;
    return std::min(base + ((significand + nudge) >> dropped), std::uint32_t{kOverflow});
  }

  static constexpr std::uint32_t widen(std::uint32_t code) noexcept {
    if (code >= kOverflow) return kWideInfinity | (code << kDropped);
    if constexpr (kRebias != 0) {
      if (code >> kMantissaBits == 0) {
        constexpr auto kStep = std::bit_cast<float>((kRebias + 1 - kMantissaBits) << 23);
        return std::bit_cast<std::uint32_t>(static_cast<float>(code) * kStep);
      }
    }
    return (code << kDropped) + (std::uint32_t{kRebias} << 23);
  }
};

using f8e4m3fn = NarrowFloat<4, 3, false>;
using f8e5m2 = NarrowFloat<5, 2, true>;
using f16 = NarrowFloat<5, 10, true>;
using bf16 = NarrowFloat<8, 7, true>;

template <>
struct DTypeOf<f8e4m3fn> : DTypeConstant<DType::f8e4m3fn> {};
template <>
struct DTypeOf<f8e5m2> : DTypeConstant<DType::f8e5m2> {};
template <>
struct DTypeOf<f16> : DTypeConstant<DType::f16> {};
template <>
struct DTypeOf<bf16> : DTypeConstant<DType::bf16> {};

}  // namespace unisono::inline abi3
