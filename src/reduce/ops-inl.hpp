// The binary operations, on vector lanes. Compiled once per SIMD target.
#if defined(UNISONO_REDUCE_OPS_INL_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef UNISONO_REDUCE_OPS_INL_HPP
#undef UNISONO_REDUCE_OPS_INL_HPP
#else
#define UNISONO_REDUCE_OPS_INL_HPP
#endif

#include <cstdint>
#include <type_traits>

#include <hwy/highway.h>

#include <unisono/types.hpp>

HWY_BEFORE_NAMESPACE();
namespace unisono::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The float minimum or maximum. Operands that are equal or unordered (NaN) are merged bit by bit:
// OR keeps a NaN a NaN and picks -0 over +0, and AND picks +0.
template <Op kOp, class V>
HWY_INLINE V float_extreme(V a, V b) {
  const V either = hn::Or(a, b);
  if constexpr (kOp == Op::min) {
    return hn::IfThenElse(hn::Lt(a, b), a, hn::IfThenElse(hn::Lt(b, a), b, either));
  } else {
    const V tied = hn::IfThenElse(hn::Eq(a, b), hn::And(a, b), either);
    return hn::IfThenElse(hn::Gt(a, b), a, hn::IfThenElse(hn::Gt(b, a), b, tied));
  }
}

template <Op kOp, class D, class V>
HWY_INLINE V combine([[maybe_unused]] D d, V a, V b) {
  if constexpr (kOp == Op::sum) {
    return hn::Add(a, b);
  } else if constexpr (kOp == Op::prod && hn::MaxLanes(D()) == 1 &&
                       std::is_integral_v<hn::TFromD<D>>) {
    // Older Highway has no product of single 64-bit lanes.
    return hn::Set(d, static_cast<hn::TFromD<D>>(uint64_t{hn::GetLane(a)} * hn::GetLane(b)));
  } else if constexpr (kOp == Op::prod) {
    return hn::Mul(a, b);
  } else if constexpr (kOp == Op::bit_and) {
    return hn::And(a, b);
  } else if constexpr (kOp == Op::bit_or) {
    return hn::Or(a, b);
  } else if constexpr (kOp == Op::bit_xor) {
    return hn::Xor(a, b);
  } else if constexpr (std::is_floating_point_v<hn::TFromD<D>>) {
    return float_extreme<kOp>(a, b);
  } else if constexpr (kOp == Op::min) {
    return hn::Min(a, b);
  } else {
    return hn::Max(a, b);
  }
}

// (re, im) *= (other_re, other_im): four products, each rounded, then a difference and a sum.
template <class V>
HWY_INLINE void multiply_complex(V& re, V& im, V other_re, V other_im) {
  const V real = hn::Sub(hn::Mul(re, other_re), hn::Mul(im, other_im));
  im = hn::Add(hn::Mul(re, other_im), hn::Mul(im, other_re));
  re = real;
}

}  // namespace unisono::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
