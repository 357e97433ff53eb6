// Element types and reductions.
#pragma once

#include <array>
#include <complex>
#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include <unisono/export.h>

namespace unisono::internal {
inline constexpr std::array<unsigned char, 17> kDTypeBytes{1, 1, 1, 2, 2, 4, 4, 8, 8,
                                                           1, 1, 2, 2, 4, 8, 8, 16};
}  // namespace unisono::internal

namespace unisono::inline abi3 {

/// The type of an element. The number in a name is the width in bits, so a `c64` is a complex of
/// two `f32`. opaque_dtype() gives further values.
enum class DType {
  boolean,
  i8,
  u8,
  i16,
  u16,
  i32,
  u32,
  i64,
  u64,
  f8e4m3fn,
  f8e5m2,
  f16,
  bf16,
  f32,
  f64,
  c64,
  c128
};

/// How a reduction combines elements. docs/numerics.md says which apply to each DType. A Reduction
/// converts to a further value.
enum class Op { sum, prod, min, max, avg, bit_and, bit_or, bit_xor };

/// For a type that Unisono lacks, and so can copy but not reduce. A buffer of it is counted in
/// bytes. Ranks whose types differ in `name` get `mismatch`. Only a hash of 16 bits travels.
UNISONO_API DType opaque_dtype(std::string_view name);
constexpr bool is_opaque(DType dtype) noexcept {
  return static_cast<int>(dtype) >= 0x100 && static_cast<int>(dtype) <= 0xffff;
}

/// The bytes in one element, or 0 for a value that is no DType.
constexpr std::size_t size_of(DType dtype) noexcept {
  const auto index = static_cast<unsigned>(dtype);
  return index < internal::kDTypeBytes.size() ? internal::kDTypeBytes[index]
         : is_opaque(dtype)                   ? 1
                                              : 0;
}

/// The enumerator's name, or that of an opaque type.
UNISONO_API std::string_view to_string(DType dtype) noexcept;
UNISONO_API std::string_view to_string(Op op) noexcept;

/// Whether `op` has a meaning on `dtype`. Reducing any other pair is `unsupported`.
UNISONO_API bool is_supported(DType dtype, Op op) noexcept;

/// A base for specialisations of DTypeOf.
template <DType kValue>
using DTypeConstant = std::integral_constant<DType, kValue>;

/// Maps a C++ type to its DType. Specialise it to pass containers of your own element type:
///
///   template <> struct unisono::DTypeOf<Half> : unisono::DTypeConstant<unisono::DType::f16> {};
template <class T>
struct DTypeOf {};

template <std::signed_integral T>
  requires(sizeof(T) <= 8 && !std::same_as<T, char>)
struct DTypeOf<T> : DTypeConstant<sizeof(T) == 1   ? DType::i8
                                  : sizeof(T) == 2 ? DType::i16
                                  : sizeof(T) == 4 ? DType::i32
                                                   : DType::i64> {};
template <std::unsigned_integral T>
  requires(sizeof(T) <= 8 && !std::same_as<T, char>)
struct DTypeOf<T> : DTypeConstant<sizeof(T) == 1   ? DType::u8
                                  : sizeof(T) == 2 ? DType::u16
                                  : sizeof(T) == 4 ? DType::u32
                                                   : DType::u64> {};
template <>
struct DTypeOf<bool> : DTypeConstant<DType::boolean> {};
// Plain char is signed on x86-64 and unsigned on AArch64. It is u8 on both.
template <>
struct DTypeOf<char> : DTypeConstant<DType::u8> {};
template <>
struct DTypeOf<std::byte> : DTypeConstant<DType::u8> {};
template <>
struct DTypeOf<float> : DTypeConstant<DType::f32> {};
template <>
struct DTypeOf<double> : DTypeConstant<DType::f64> {};
template <>
struct DTypeOf<std::complex<float>> : DTypeConstant<DType::c64> {};
template <>
struct DTypeOf<std::complex<double>> : DTypeConstant<DType::c128> {};

/// A type that buffers can hold.
template <class T>
concept Element = size_of(DTypeOf<std::remove_cv_t<T>>::value) == sizeof(T);

template <Element T>
inline constexpr DType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

}  // namespace unisono::inline abi3
