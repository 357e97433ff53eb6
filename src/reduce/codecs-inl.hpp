// How each dtype is loaded into vector lanes and stored from them. Compiled once per SIMD target.
//
// A codec names the `Lane` type that arithmetic happens in and the `Stored` type in memory.
#if defined(UNISONO_REDUCE_CODECS_INL_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef UNISONO_REDUCE_CODECS_INL_HPP
#undef UNISONO_REDUCE_CODECS_INL_HPP
#else
#define UNISONO_REDUCE_CODECS_INL_HPP
#endif

#include <cstdint>
#include <type_traits>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace unisono::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
struct Plain {
  using Lane = T;
  using Stored = T;

  template <class D, class V>
  static HWY_INLINE V widen(D /*d*/, V stored) {
    return stored;
  }
  template <class D, class V>
  static HWY_INLINE V narrow(D /*d*/, V lanes) {
    return lanes;
  }
};

// Any byte but 0 is true, and becomes 1.
struct Boolean : Plain<uint8_t> {
  template <class D, class V>
  static HWY_INLINE V widen(D d, V stored) {
    return hn::Min(stored, hn::Set(d, 1));
  }
};

// Widens bytes to 16 bits for products, because x86 has no vector multiply for bytes.
struct WidenedByte {
  using Lane = uint16_t;
  using Stored = uint8_t;

  template <class D, class V>
  static HWY_INLINE auto widen(D d, V stored) {
    return hn::PromoteTo(d, stored);
  }
  template <class D, class V>
  static HWY_INLINE auto narrow(D /*d*/, V lanes) {
    return hn::TruncateTo(hn::Rebind<uint8_t, D>(), lanes);
  }
};

// Adds the bias that makes a later right shift by kDropped round to nearest even.
template <int kDropped, class D, class V>
HWY_INLINE V add_rounding(D d, V bits) {
  const V odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(d, 1));
  return hn::Add(hn::Add(bits, hn::Set(d, (1 << (kDropped - 1)) - 1)), odd);
}

// Rounds with integer operations, because Highway's own conversion truncates in some versions.
struct BFloat16 {
  using Lane = float;
  using Stored = uint16_t;

  template <class D, class V>
  static HWY_INLINE auto widen(D d, V stored) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), stored)));
  }
  template <class D, class V>
  static HWY_INLINE auto narrow(D d, V lanes) {
    const hn::RebindToUnsigned<D> du;
    // Rounding could carry a NaN's payload into the sign, so NaN gets a payload that cannot.
    const V tidy =
        hn::IfThenElse(hn::Eq(lanes, lanes), lanes, hn::BitCast(d, hn::Set(du, 0x7fc00000U)));
    const auto rounded = hn::ShiftRight<16>(add_rounding<16>(du, hn::BitCast(du, tidy)));
    return hn::TruncateTo(hn::Rebind<uint16_t, D>(), rounded);
  }
};

// Handles the even or the odd bf16 of each 32-bit word, which needs no shuffle to widen or to
// narrow. A NaN computed from bf16 values has its low 16 bits clear, so rounding cannot carry into
// its sign.
template <bool kOdd>
struct BFloat16Half {
  using Stored = uint32_t;

  template <class D, class V>
  static HWY_INLINE auto widen(D d, V words) {
    const hn::RebindToUnsigned<D> du;
    return hn::BitCast(d,
                       kOdd ? hn::And(words, hn::Set(du, 0xffff0000U)) : hn::ShiftLeft<16>(words));
  }
  template <class D, class V>
  static HWY_INLINE auto narrow(D /*d*/, V lanes) {
    const hn::RebindToUnsigned<D> du;
    const auto rounded = add_rounding<16>(du, hn::BitCast(du, lanes));
    return kOdd ? hn::And(rounded, hn::Set(du, 0xffff0000U)) : hn::ShiftRight<16>(rounded);
  }
};

// Converts the float formats that have fewer exponent bits than f32, by integer arithmetic on the
// magnitude.
template <int kExponentBits, int kMantissaBits, bool kHasInfinity>
struct SmallFloat {
  using Lane = float;
  using Stored = std::conditional_t<(kExponentBits + kMantissaBits < 8), uint8_t, uint16_t>;

  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr int32_t kRebias = (128 - (1 << (kExponentBits - 1))) << 23;
  static constexpr int32_t kNan = (1 << kSignBit) - 1;
  static constexpr int32_t kOverflow = kHasInfinity ? kNan + 1 - (1 << kMantissaBits) : kNan;
  static constexpr int32_t kWideInfinity = 0x7f800000;
  static constexpr int32_t kWideLeastNormal = kRebias + (1 << 23);
  // An f32 whose last mantissa bit equals the format's least subnormal. Adding it to a value makes
  // the FPU round that value to a subnormal.
  static constexpr int32_t kMagic = kWideLeastNormal + (kDropped << 23);

  template <class D, class V>
  static HWY_INLINE auto widen(D d, V stored) {
    const hn::RebindToSigned<D> di;
    const hn::RebindToUnsigned<D> du;
    const auto bits = hn::PromoteTo(du, stored);
    const auto code = hn::And(hn::BitCast(di, bits), hn::Set(di, kNan));
    const auto magic = hn::Set(di, kMagic);
    const auto subnormal = hn::Sub(hn::BitCast(d, hn::Or(code, magic)), hn::BitCast(d, magic));
    auto wide = hn::Add(hn::ShiftLeft<kDropped>(code), hn::Set(di, kRebias));
    wide = hn::IfThenElse(hn::Lt(code, hn::Set(di, kOverflow)), wide,
                          hn::Or(wide, hn::Set(di, kWideInfinity)));
    wide = hn::IfThenElse(hn::Lt(code, hn::Set(di, 1 << kMantissaBits)), hn::BitCast(di, subnormal),
                          wide);
    const auto sign = hn::ShiftLeft<31>(hn::ShiftRight<kSignBit>(bits));
    return hn::BitCast(d, hn::Or(hn::BitCast(du, wide), sign));
  }

  template <class D, class V>
  static HWY_INLINE auto narrow(D d, V lanes) {
    const hn::RebindToSigned<D> di;
    const hn::RebindToUnsigned<D> du;
    const auto wide = hn::And(hn::BitCast(di, lanes), hn::Set(di, INT32_MAX));
    const auto magic = hn::Set(di, kMagic);
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, wide), hn::BitCast(d, magic))), magic);
    auto code =
        hn::ShiftRight<kDropped>(add_rounding<kDropped>(di, hn::Sub(wide, hn::Set(di, kRebias))));
    code = hn::Min(code, hn::Set(di, kOverflow));
    code = hn::IfThenElse(hn::Lt(wide, hn::Set(di, kWideLeastNormal)), subnormal, code);
    code = hn::IfThenElse(hn::Gt(wide, hn::Set(di, kWideInfinity)), hn::Set(di, kNan), code);
    const auto sign = hn::ShiftLeft<kSignBit>(hn::ShiftRight<31>(hn::BitCast(du, lanes)));
    return hn::TruncateTo(hn::Rebind<Stored, D>(), hn::Or(hn::BitCast(du, code), sign));
  }
};

using Float8E4M3 = SmallFloat<4, 3, false>;
using Float8E5M2 = SmallFloat<5, 2, true>;

// Use Highway's f16 conversions only where they are hardware instructions. Its software fallback
// truncates, and does not handle infinity.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)) || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)
struct Float16 {
  using Lane = float;
  using Stored = uint16_t;

  template <class D, class V>
  static HWY_INLINE auto widen(D d, V stored) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), stored));
  }
  template <class D, class V>
  static HWY_INLINE auto narrow(D /*d*/, V lanes) {
    return hn::BitCast(hn::Rebind<uint16_t, D>(),
                       hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), lanes));
  }
};
#else
using Float16 = SmallFloat<5, 10, true>;
#endif

}  // namespace unisono::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
