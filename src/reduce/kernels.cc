// The SIMD loops. Highway compiles this file once per instruction set and picks one at run time.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "os/cpu.hpp"
#include "reduce/pass.hpp"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reduce/kernels.cc"
#include <hwy/foreach_target.h>  // must precede the other Highway headers
#include <hwy/cache_control.h>
#include <hwy/highway.h>
// clang-format on

#include "reduce/codecs-inl.hpp"
#include "reduce/ops-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace unisono::internal::HWY_NAMESPACE {
namespace {

// The elements before and after the full vectors go one lane at a time. They use memcpy, because
// the data need not be aligned to the element size.
template <class D>
constexpr bool kOneLane = hn::MaxLanes(D()) == 1;

template <class D>
HWY_INLINE auto load(D d, const std::byte* from) {
  if constexpr (kOneLane<D>) {
    hn::TFromD<D> lane;
    std::memcpy(&lane, from, sizeof(lane));
    return hn::Set(d, lane);
  } else {
    return hn::LoadU(d, reinterpret_cast<const hn::TFromD<D>*>(from));
  }
}

template <class D, class V>
HWY_INLINE void store(D d, V value, std::byte* to, bool streamed) {
  // Highway's Stream() writes at least 16 bytes, even for a shorter vector.
  constexpr bool kCanStream = hn::MaxLanes(D()) * sizeof(hn::TFromD<D>) >= 16;
  if constexpr (kOneLane<D>) {
    const hn::TFromD<D> lane = hn::GetLane(value);
    std::memcpy(to, &lane, sizeof(lane));
  } else if (kCanStream && streamed) {
    hn::Stream(value, d, reinterpret_cast<hn::TFromD<D>*>(to));
  } else {
    hn::StoreU(value, d, reinterpret_cast<hn::TFromD<D>*>(to));
  }
}

size_t bytes_to_boundary(const std::byte* pointer, size_t boundary) {
  return -reinterpret_cast<uintptr_t>(pointer) & (boundary - 1);
}

// A local copy of a Pass. Stores through byte pointers cannot alias the copy, so the compiler keeps
// it in registers.
struct Operands {
  HWY_INLINE explicit Operands(const Pass& pass)
      : inputs(pass.in.size()),
        a(pass.in[0]),
        b(inputs > 1 ? pass.in[1] : nullptr),
        c(inputs > 2 ? pass.in[2] : nullptr),
        d(inputs > 3 ? pass.in[3] : nullptr),
        first(pass.out[0].data),
        second(pass.out.size() > 1 ? pass.out[1].data : nullptr),
        divisor(pass.divisor) {}

  size_t inputs;
  const std::byte* a;
  const std::byte* b;
  const std::byte* c;
  const std::byte* d;
  std::byte* first;
  std::byte* second;
  size_t divisor;
  bool stream_first = false;
  bool stream_second = false;
};

// The reduction loop. Loads with the codec `In` and stores with the codec `Out`. Each element is
// kParts lanes: two for a complex number.
template <class In, class Out, Op kOp, size_t kParts = 1>
class Sweep {
 public:
  // A pass of a few elements skips the set-up of the vector loops, which would take most of its
  // time.
  static void run(const Pass& pass) {
    constexpr size_t kFewestForVectors = 4;
    const size_t count = pass.count * kParts;
    if constexpr (kOp == Op::sum && std::is_floating_point_v<Lane>) {
      if (pass.in.size() > Pass::kMaxInputs) return run_many(pass);
    }
    if (count >= kFewestForVectors) return run_vectors(pass);
    const Operands on(pass);
    for (size_t at = 0; at < count; ++at) step(hn::CappedTag<Lane, 1>(), on, at);
  }

 private:
  // A long pass first aligns its first output to a cache line. Streaming stores need the alignment,
  // and stores that straddle two lines are slow. Returns how many lanes come before the line.
  static HWY_INLINE size_t align(const Pass& pass, Operands& on) {
    constexpr size_t kAlignFromBytes = 4096;
    constexpr size_t kStreamFromBytes = 256;
    const bool is_streamed = pass.out[0].caching == Caching::streamed;
    if (pass.count * kParts * kOutBytes < (is_streamed ? kStreamFromBytes : kAlignFromBytes))
      return 0;
    const size_t head = bytes_to_boundary(on.first, kCacheLine) / kOutBytes;
    const auto streams = [&](const Destination& to) {
      return to.caching == Caching::streamed &&
             bytes_to_boundary(to.data + (head * kOutBytes), kCacheLine) == 0;
    };
    on.stream_first = streams(pass.out[0]);
    on.stream_second = on.second != nullptr && streams(pass.out[1]);
    return head;
  }

  // The sum of up to kWidth inputs.
  template <size_t kWidth, class D>
  static HWY_INLINE auto sum_of(D d, const std::byte* const* in, size_t inputs, size_t offset) {
    if constexpr (kWidth == 1) {
      hwy::Prefetch(*in + offset + (16 * kCacheLine));
      return read<In>(d, *in + offset);
    } else {
      constexpr size_t kHalf = kWidth / 2;
      const auto left = sum_of<kHalf>(d, in, inputs, offset);
      return inputs <= kHalf
                 ? left
                 : combine<kOp>(d, left, sum_of<kHalf>(d, in + kHalf, inputs - kHalf, offset));
    }
  }

  static HWY_NOINLINE void run_many(const Pass& pass) {
    const size_t count = pass.count * kParts;
    Operands on(pass);
    size_t at = 0;
    const auto sweep = [&](auto d, size_t end) HWY_ATTR {
      for (; at + hn::Lanes(d) <= end; at += hn::Lanes(d)) {
        const auto sum = sum_of<Pass::kMaxSummands>(d, pass.in.data(), on.inputs, at * kInBytes);
        write(d, on, at,
              on.divisor == 1 ? sum : hn::Div(sum, hn::Set(d, static_cast<Lane>(on.divisor))));
      }
    };
    sweep(hn::CappedTag<Lane, 1>(), align(pass, on));
    sweep(hn::ScalableTag<Lane>(), count);
    sweep(hn::CappedTag<Lane, 1>(), count);
  }

  static HWY_NOINLINE void run_vectors(const Pass& pass) {
    const hn::ScalableTag<Lane> wide;
    const hn::CappedTag<Lane, 1> single;
    const size_t lanes = hn::Lanes(wide);
    const size_t count = pass.count * kParts;
    Operands on(pass);

    size_t at = align(pass, on);
    for (size_t head = 0; head < at; ++head) step(single, on, head);
    const bool is_pair = on.inputs == 2 && on.divisor == 1;
    if constexpr (std::is_same_v<In, BFloat16> && std::is_same_v<Out, BFloat16>) {
      at = is_pair ? by_halves<true>(wide, on, at, count) : by_halves<false>(wide, on, at, count);
    } else if (is_pair) {
      for (; at + (2 * lanes) <= count; at += 2 * lanes) {
        write(wide, on, at, tree<In, true>(wide, on, at * kInBytes),
              tree<In, true>(wide, on, (at + lanes) * kInBytes));
      }
    } else if constexpr (kOp == Op::sum) {
      for (; at + (2 * lanes) <= count; at += 2 * lanes) {
        write(wide, on, at, tree<In, false>(wide, on, at * kInBytes),
              tree<In, false>(wide, on, (at + lanes) * kInBytes));
      }
    }
    for (; at + lanes <= count; at += lanes) step(wide, on, at);
    for (; at < count; ++at) step(single, on, at);
  }

  using Lane = typename In::Lane;
  static constexpr size_t kInBytes = sizeof(typename In::Stored);
  static constexpr size_t kOutBytes = sizeof(typename Out::Stored);

  template <class Codec, class D>
  static HWY_INLINE auto read(D d, const std::byte* from) {
    return Codec::widen(d, load(hn::Rebind<typename Codec::Stored, D>(), from));
  }

  // Reduces one vector from each input, at byte `offset`. kIsPair promises exactly two inputs and
  // no divisor.
  template <class Codec, bool kIsPair, class D>
  static HWY_INLINE auto tree(D d, const Operands& on, size_t offset) {
    auto value = read<Codec>(d, on.a + offset);
    if (kIsPair || on.inputs > 1) value = combine<kOp>(d, value, read<Codec>(d, on.b + offset));
    if (kIsPair) return value;
    if (on.inputs > 2) {
      auto right = read<Codec>(d, on.c + offset);
      if (on.inputs > 3) right = combine<kOp>(d, right, read<Codec>(d, on.d + offset));
      value = combine<kOp>(d, value, right);
    }
    if constexpr (kOp == Op::sum && std::is_floating_point_v<Lane>) {
      if (on.divisor != 1) value = hn::Div(value, hn::Set(d, static_cast<Lane>(on.divisor)));
    }
    return value;
  }

  template <bool kIsPair, class D>
  static HWY_INLINE auto both_halves(D d, const Operands& on, size_t offset) {
    using Even = BFloat16Half<false>;
    using Odd = BFloat16Half<true>;
    return hn::Or(Even::narrow(d, tree<Even, kIsPair>(d, on, offset)),
                  Odd::narrow(d, tree<Odd, kIsPair>(d, on, offset)));
  }

  // The bf16 loop, which reduces even and odd elements separately. Returns the index of the first
  // element that it has left undone.
  template <bool kIsPair, class D>
  static HWY_INLINE size_t by_halves(D d, const Operands& on, size_t at, size_t count) {
    const size_t elements = 2 * hn::Lanes(d);
    for (; at + (2 * elements) <= count; at += 2 * elements) {
      write_narrowed(hn::RebindToUnsigned<D>(), on, at * kOutBytes,
                     both_halves<kIsPair>(d, on, at * kInBytes),
                     both_halves<kIsPair>(d, on, (at + elements) * kInBytes));
    }
    return at;
  }

  // Writes consecutive vectors to one output and then to the other, so that each cache line is
  // filled in one go.
  template <class D, class... V>
  static HWY_INLINE void write(D d, const Operands& on, size_t at, V... vectors) {
    write_narrowed(hn::Rebind<typename Out::Stored, D>(), on, at * kOutBytes,
                   Out::narrow(d, vectors)...);
  }

  template <class D, class... V>
  static HWY_INLINE void write_narrowed(D d, const Operands& on, size_t offset, V... vectors) {
    const size_t width = hn::Lanes(d) * sizeof(hn::TFromD<D>);
    std::byte* to = on.first + offset;
    (store(d, vectors, std::exchange(to, to + width), on.stream_first), ...);
    if (on.second == nullptr) return;
    to = on.second + offset;
    (store(d, vectors, std::exchange(to, to + width), on.stream_second), ...);
  }

  template <class D>
  static HWY_INLINE void step(D d, const Operands& on, size_t at) {
    write(d, on, at, tree<In, false>(d, on, at * kInBytes));
  }
};

// The product of complex numbers: the only reduction in which a lane depends on its neighbour.
template <class T>
class ComplexProduct {
 public:
  static void run(const Pass& pass) {
    const hn::ScalableTag<T> wide;
    const Operands on(pass);
    size_t at = 0;
    for (; at + hn::Lanes(wide) <= pass.count; at += hn::Lanes(wide)) step(wide, on, at);
    for (; at < pass.count; ++at) step(hn::CappedTag<T, 1>(), on, at);
  }

 private:
  template <class D, class V>
  static HWY_INLINE void read(D d, const std::byte* from, V& re, V& im) {
    if constexpr (kOneLane<D>) {
      re = load(d, from);
      im = load(d, from + sizeof(T));
    } else {
      hn::LoadInterleaved2(d, reinterpret_cast<const T*>(from), re, im);
    }
  }

  template <class D, class V>
  static HWY_INLINE void write(D d, V re, V im, std::byte* to) {
    if constexpr (kOneLane<D>) {
      store(d, re, to, false);
      store(d, im, to + sizeof(T), false);
    } else {
      hn::StoreInterleaved2(re, im, d, reinterpret_cast<T*>(to));
    }
  }

  // Multiplies the numbers at `left` by those at `right`, or only loads them if `right` is null.
  template <class D, class V>
  static HWY_INLINE void pair(D d, const std::byte* left, const std::byte* right, size_t offset,
                              V& re, V& im) {
    read(d, left + offset, re, im);
    if (right == nullptr) return;
    V other_re;
    V other_im;
    read(d, right + offset, other_re, other_im);
    multiply_complex(re, im, other_re, other_im);
  }

  template <class D>
  static HWY_INLINE void step(D d, const Operands& on, size_t at) {
    const size_t offset = at * 2 * sizeof(T);
    hn::Vec<D> re;
    hn::Vec<D> im;
    pair(d, on.a, on.b, offset, re, im);
    if (on.inputs > 2) {
      hn::Vec<D> other_re;
      hn::Vec<D> other_im;
      pair(d, on.c, on.d, offset, other_re, other_im);
      multiply_complex(re, im, other_re, other_im);
    }
    write(d, re, im, on.first + offset);
    if (on.second != nullptr) write(d, re, im, on.second + offset);
  }
};

template <class In, class Out = In>
Kernel float_kernel(Op op) {
  if (op == Op::prod) return Sweep<In, Out, Op::prod>::run;
  if (op == Op::min) return Sweep<In, Out, Op::min>::run;
  if (op == Op::max) return Sweep<In, Out, Op::max>::run;
  return Sweep<In, Out, Op::sum>::run;
}

template <class Codec>
Kernel narrow_kernel(DType in, DType out, Op op) {
  if (in == out) return float_kernel<Codec>(op);
  return out == DType::f32 ? float_kernel<Codec, Plain<float>>(op)
                           : float_kernel<Plain<float>, Codec>(op);
}

// Only min and max depend on the sign. The rest share the unsigned kernels, which wrap.
template <class T>
Kernel integer_kernel(Op op) {
  using Unsigned = Plain<std::make_unsigned_t<T>>;
  using Factor = std::conditional_t<sizeof(T) == 1, WidenedByte, Unsigned>;
  if (op == Op::sum) return Sweep<Unsigned, Unsigned, Op::sum>::run;
  if (op == Op::prod) return Sweep<Factor, Factor, Op::prod>::run;
  if (op == Op::min) return Sweep<Plain<T>, Plain<T>, Op::min>::run;
  if (op == Op::max) return Sweep<Plain<T>, Plain<T>, Op::max>::run;
  if (op == Op::bit_and) return Sweep<Unsigned, Unsigned, Op::bit_and>::run;
  if (op == Op::bit_or) return Sweep<Unsigned, Unsigned, Op::bit_or>::run;
  return Sweep<Unsigned, Unsigned, Op::bit_xor>::run;
}

Kernel boolean_kernel(Op op) {
  if (op == Op::bit_xor) return Sweep<Boolean, Boolean, Op::bit_xor>::run;
  const bool any = op == Op::sum || op == Op::max || op == Op::bit_or;
  return any ? Sweep<Boolean, Boolean, Op::bit_or>::run : Sweep<Boolean, Boolean, Op::bit_and>::run;
}

template <class T>
Kernel complex_kernel(Op op) {
  return op == Op::prod ? ComplexProduct<T>::run : Sweep<Plain<T>, Plain<T>, Op::sum, 2>::run;
}

}  // namespace

Kernel find_kernel_here(DType in, DType out, Op op) {
  switch (in == DType::f32 ? out : in) {
      // clang-format off
    case DType::boolean:  return boolean_kernel(op);
    case DType::i8:       return integer_kernel<int8_t>(op);
    case DType::u8:       return integer_kernel<uint8_t>(op);
    case DType::i16:      return integer_kernel<int16_t>(op);
    case DType::u16:      return integer_kernel<uint16_t>(op);
    case DType::i32:      return integer_kernel<int32_t>(op);
    case DType::u32:      return integer_kernel<uint32_t>(op);
    case DType::i64:      return integer_kernel<int64_t>(op);
    case DType::u64:      return integer_kernel<uint64_t>(op);
    case DType::f8e4m3fn: return narrow_kernel<Float8E4M3>(in, out, op);
    case DType::f8e5m2:   return narrow_kernel<Float8E5M2>(in, out, op);
    case DType::f16:      return narrow_kernel<Float16>(in, out, op);
    case DType::bf16:     return narrow_kernel<BFloat16>(in, out, op);
    case DType::f32:      return float_kernel<Plain<float>>(op);
    case DType::f64:      return float_kernel<Plain<double>>(op);
    case DType::c64:      return complex_kernel<float>(op);
    case DType::c128:     return complex_kernel<double>(op);
      // clang-format on
  }
  return nullptr;
}

template <bool kStreamed>
HWY_INLINE size_t copy_vectors(const std::byte* from, std::byte* to, size_t at, size_t bytes) {
  const hn::ScalableTag<uint64_t> d;
  const size_t width = hn::Lanes(d) * sizeof(uint64_t);
  for (; at + (2 * width) <= bytes; at += 2 * width) {
    const auto low = load(d, from + at);
    const auto high = load(d, from + at + width);
    store(d, low, to + at, kStreamed);
    store(d, high, to + at + width, kStreamed);
  }
  return at;
}

void vector_copy_here(const std::byte* from, std::byte* to, size_t bytes, Caching caching) {
  size_t at = std::min(bytes, bytes_to_boundary(to, kCacheLine));
  std::memcpy(to, from, at);
  at = caching == Caching::streamed ? copy_vectors<true>(from, to, at, bytes)
                                    : copy_vectors<false>(from, to, at, bytes);
  std::memcpy(to + at, from + at, bytes - at);
}

int64_t target_here() { return HWY_TARGET; }

}  // namespace unisono::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace unisono::internal {

HWY_EXPORT(find_kernel_here);
HWY_EXPORT(vector_copy_here);
HWY_EXPORT(target_here);

Kernel find_kernel(DType in, DType out, Op op) {
  return HWY_DYNAMIC_DISPATCH(find_kernel_here)(in, out, op);
}

void vector_copy(const std::byte* from, std::byte* to, size_t bytes, Caching caching) {
  HWY_DYNAMIC_DISPATCH(vector_copy_here)(from, to, bytes, caching);
}

void flush_streams() { hwy::FlushStream(); }

std::string_view simd_target() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(target_here)()); }

}  // namespace unisono::internal
#endif
