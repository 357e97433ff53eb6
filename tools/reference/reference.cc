#include "reference/reference.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include <unisono/narrow_float.hpp>

#include "core/token.hpp"

namespace unisono::reference {
namespace {

template <class T>
constexpr bool kIsComplex =
    std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

// The type that T is accumulated in.
template <class T>
using Wide = std::conditional_t<std::is_arithmetic_v<T> || kIsComplex<T>, T, float>;

// Calls `visitor` with a value of the C++ type of `dtype`.
template <class Visitor>
auto visit(DType dtype, const Visitor& visitor) {
  switch (dtype) {
      // clang-format off
    case DType::boolean:  return visitor(bool{});
    case DType::i8:       return visitor(int8_t{});
    case DType::u8:       return visitor(uint8_t{});
    case DType::i16:      return visitor(int16_t{});
    case DType::u16:      return visitor(uint16_t{});
    case DType::i32:      return visitor(int32_t{});
    case DType::u32:      return visitor(uint32_t{});
    case DType::i64:      return visitor(int64_t{});
    case DType::u64:      return visitor(uint64_t{});
    case DType::f8e4m3fn: return visitor(f8e4m3fn{});
    case DType::f8e5m2:   return visitor(f8e5m2{});
    case DType::f16:      return visitor(f16{});
    case DType::bf16:     return visitor(bf16{});
    case DType::f32:      return visitor(float{});
    case DType::f64:      return visitor(double{});
    case DType::c64:      return visitor(std::complex<float>{});
    case DType::c128:     return visitor(std::complex<double>{});
      // clang-format on
  }
  throw std::invalid_argument("unknown dtype");
}

template <class T>
Wide<T> load(std::span<const std::byte> data, size_t index) {
  if constexpr (std::is_same_v<T, bool>) {
    return data[index] != std::byte{0};
  } else {
    T value;
    std::memcpy(&value, &data[index * sizeof(T)], sizeof(T));
    return value;
  }
}

template <class T>
void store(Data& data, size_t index, T value) {
  std::memcpy(&data[index * sizeof(T)], &value, sizeof(T));
}

bool combine(Op op, bool a, bool b) {
  if (op == Op::bit_xor) return a != b;
  return op == Op::sum || op == Op::max || op == Op::bit_or ? a || b : a && b;
}

template <std::integral T>
T combine(Op op, T a, T b) {
  const auto x = static_cast<uint64_t>(static_cast<std::make_unsigned_t<T>>(a));
  const auto y = static_cast<uint64_t>(static_cast<std::make_unsigned_t<T>>(b));
  if (op == Op::min) return std::min(a, b);
  if (op == Op::max) return std::max(a, b);
  if (op == Op::sum) return static_cast<T>(x + y);
  if (op == Op::prod) return static_cast<T>(x * y);
  if (op == Op::bit_and) return static_cast<T>(x & y);
  return static_cast<T>(op == Op::bit_or ? x | y : x ^ y);
}

template <std::floating_point T>
T combine(Op op, T a, T b) {
  if (op == Op::sum || op == Op::avg) return a + b;
  if (op == Op::prod) return a * b;
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == Op::min) ? a : b;
}

template <class T>
std::complex<T> combine(Op op, std::complex<T> a, std::complex<T> b) {
  if (op != Op::prod) return a + b;
  return {(a.real() * b.real()) - (a.imag() * b.imag()),
          (a.real() * b.imag()) + (a.imag() * b.real())};
}

template <class T>
Wide<T> tree(Op op, std::span<const Data> inputs, size_t index) {
  if (inputs.size() == 1) return load<T>(inputs[0], index);
  const size_t left = std::bit_floor(inputs.size() - 1);
  return combine(op, tree<T>(op, inputs.first(left), index),
                 tree<T>(op, inputs.subspan(left), index));
}

template <class T>
bool both_nan(T a, T b) {
  return std::isnan(static_cast<double>(a)) && std::isnan(static_cast<double>(b));
}

template <class T>
bool same(std::span<const std::byte> a, std::span<const std::byte> b, size_t index) {
  if (std::memcmp(&a[index * sizeof(T)], &b[index * sizeof(T)], sizeof(T)) == 0) return true;
  if constexpr (kIsComplex<T>) {
    using Part = typename T::value_type;
    return same<Part>(a, b, 2 * index) && same<Part>(a, b, (2 * index) + 1);
  } else {
    return both_nan(load<T>(a, index), load<T>(b, index));
  }
}

class Random {
 public:
  explicit Random(uint64_t seed) : state_(internal::scramble(seed)) {}

  uint64_t bits() { return internal::scramble(++state_); }

  // Either sign, and a magnitude from 1/8 to 8.
  double moderate() {
    const uint64_t word = bits();
    const double magnitude = std::ldexp(1 + (static_cast<double>(word >> 12) * 0x1p-52),
                                        static_cast<int>((word >> 1) % 6) - 3);
    return word % 2 == 0 ? magnitude : -magnitude;
  }

 private:
  uint64_t state_;
};

template <class T, class Source>
T make(Random& random, const Source& number) {
  if constexpr (std::is_same_v<T, bool>) {
    return random.bits() % 2 == 0;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(random.bits());
  } else if constexpr (kIsComplex<T>) {
    return {make<typename T::value_type>(random, number),
            make<typename T::value_type>(random, number)};
  } else {
    return T(static_cast<Wide<T>>(number()));
  }
}

}  // namespace

std::vector<DType> all_dtypes() {
  std::vector<DType> dtypes;
  for (int i = 0; i <= static_cast<int>(DType::c128); ++i) dtypes.push_back(static_cast<DType>(i));
  return dtypes;
}

std::vector<Op> all_ops() {
  return {Op::sum, Op::prod, Op::min, Op::max, Op::avg, Op::bit_and, Op::bit_or, Op::bit_xor};
}

Data reduce(DType dtype, Op op, std::span<const Data> inputs) {
  return visit(dtype, [&]<class T>(T /*type*/) {
    Data result(inputs[0].size());
    for (size_t i = 0; i < result.size() / sizeof(T); ++i) {
      Wide<T> value = tree<T>(op, inputs, i);
      if constexpr (kIsComplex<T>) {
        if (op == Op::avg) value /= static_cast<typename T::value_type>(inputs.size());
      } else if constexpr (!std::is_integral_v<T>) {
        if (op == Op::avg) value /= static_cast<Wide<T>>(inputs.size());
      }
      store(result, i, T(value));
    }
    return result;
  });
}

size_t count_differences(DType dtype, std::span<const std::byte> a, std::span<const std::byte> b) {
  if (a.size() != b.size()) throw std::invalid_argument("the two differ in length");
  if (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0) return 0;
  return visit(dtype, [&]<class T>(T /*type*/) {
    size_t differences = 0;
    for (size_t i = 0; i < a.size() / sizeof(T); ++i) differences += same<T>(a, b, i) ? 0 : 1;
    return differences;
  });
}

Data random_values(DType dtype, size_t count, uint64_t seed) {
  return visit(dtype, [&]<class T>(T /*type*/) {
    Random random(seed);
    Data data(count * sizeof(T));
    for (size_t i = 0; i < count; ++i)
      store(data, i, make<T>(random, [&] { return random.moderate(); }));
    return data;
  });
}

Data hostile_values(DType dtype, size_t count, uint64_t seed) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr std::array kSpecial{
      0.0, -0.0, 0.0, -0.0, 1.0, kInfinity, -kInfinity, std::numeric_limits<double>::quiet_NaN()};
  return visit(dtype, [&]<class T>(T /*type*/) {
    Random random(seed);
    Data data(count * sizeof(T));
    for (std::byte& byte : data) byte = static_cast<std::byte>(random.bits());
    for (size_t i = 0; i < count; ++i) {
      if (random.bits() % 4 != 0) continue;
      store(data, i, make<T>(random, [&] { return kSpecial.at(random.bits() % kSpecial.size()); }));
    }
    return data;
  });
}

// In every float type, a top byte of 0x40 and then zeros is 2.
Data exact_values(DType dtype, size_t count, uint64_t seed) {
  Data values = random_values(dtype, count, seed);
  for (size_t at = 0; dtype > DType::u64 && at < values.size(); ++at) {
    const bool is_top = (at + 1) % size_of(dtype) == 0;
    values[at] = is_top ? (values[at] & std::byte{0x80}) | std::byte{0x40} : std::byte{0};
  }
  return values;
}

void tile(const Data& period, std::span<std::byte> to) {
  for (size_t at = 0; at < to.size(); at += period.size()) {
    std::memcpy(&to[at], period.data(), std::min(period.size(), to.size() - at));
  }
}

}  // namespace unisono::reference
