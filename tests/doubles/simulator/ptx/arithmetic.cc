// The instructions that compute one register from others.
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "program.hpp"

namespace simulator::ptx {
namespace {

using enum Opcode;

constexpr Type kF32{Type::ieee_float, 32};

double to_double(uint64_t bits, Type type) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (type.kind == Type::brain_float) return to_double(bits << 16, kF32);
  return __half2float(__half_raw{static_cast<uint16_t>(bits)});
}

// Rounds to nearest. As on a GPU, any NaN below 64 bits comes out as the canonical one.
uint64_t from_double(double value, Type type) {
  if (type.bits == 64) return std::bit_cast<uint64_t>(value);
  if (std::isnan(value)) return (uint64_t{1} << (type.bits - 1)) - 1;
  if (type.kind == Type::ieee_float && type.bits == 16) return __half_raw(__double2half(value)).x;
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  return type.bits == 32 ? bits : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

template <class T>
uint8_t relate(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

// Computes in double, which has enough digits that rounding a sum, product or quotient a second
// time gives the correctly rounded float.
double on_floats(Opcode opcode, Type type, double a, double b, double c = 0) {
  switch (opcode) {
      // clang-format off
    case add: return a + b;
    case sub: return a - b;
    case mul: return a * b;
    case Opcode::div: return a / b;
    case min: return a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b);
    case max: return a == b ? (std::signbit(a) ? b : a) : std::fmax(a, b);
    case neg: return -a;
    case Opcode::abs: return std::fabs(a);
    default: return type.bits == 64 ? std::fma(a, b, c) : std::fmaf(a, b, c);
      // clang-format on
  }
}

uint64_t convert(const Instruction& instruction, uint64_t bits) {
  const Type from = instruction.source_type;
  const Type to = instruction.type;
  if (!from.is_float()) {
    const uint64_t value = extend(bits, from);
    if (!to.is_float()) return extend(value, to);
    const bool is_signed = from.kind == Type::signed_int;
    const long double exact =
        is_signed ? static_cast<long double>(static_cast<int64_t>(value)) : value;
    return from_double(to.bits == 64 ? static_cast<double>(exact) : static_cast<float>(exact), to);
  }
  const double value = to_double(bits, from);
  if (to.is_float()) return from_double(instruction.truncates ? std::trunc(value) : value, to);
  if (std::isnan(value)) return 0;
  const bool is_signed = to.kind == Type::signed_int;
  const long double limit = std::ldexp(1.0L, to.bits - (is_signed ? 1 : 0));
  const auto clamped = std::clamp<long double>(value, is_signed ? -limit : 0, limit - 1);
  return is_signed ? static_cast<int64_t>(clamped) : static_cast<uint64_t>(clamped);
}

uint64_t permute(uint64_t bytes, uint64_t selectors) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const uint64_t byte = (bytes >> (8 * (selectors & 7))) & 0xff;
    result |= ((selectors & 8) == 0 ? byte : (byte >> 7) * 0xff) << (8 * i);
  }
  return result;
}

uint64_t low_bits(uint64_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

uint64_t multiply(const Instruction& instruction, uint64_t a, uint64_t b) {
  if (!instruction.high) return a * b;
  __extension__ using Wide = unsigned __int128;
  const auto widen = [&](uint64_t value) {
    return instruction.type.kind == Type::signed_int
               ? static_cast<Wide>(static_cast<int64_t>(value))
               : value;
  };
  return (widen(a) * widen(b)) >> instruction.type.bits;
}

uint64_t on_integers(const Instruction& instruction, const std::array<uint64_t, 4>& inputs) {
  const Type type = instruction.type;
  const bool is_signed = type.kind == Type::signed_int;
  const uint64_t a = extend(inputs[0], type);
  const uint64_t b = extend(inputs[1], type);
  const auto x = static_cast<int64_t>(a);
  const auto y = static_cast<int64_t>(b);
  const auto shift = static_cast<uint32_t>(inputs[1]);
  const uint64_t c = inputs[2];
  switch (instruction.opcode) {
      // clang-format off
    case add: return a + b;
    case sub: return a - b;
    case mul: return multiply(instruction, a, b);
    case mad: return multiply(instruction, a, b) + c;
    case Opcode::div: return b == 0 ? ~b : !is_signed ? a / b : y == -1 ? -a : x / y;
    case rem: return b == 0 ? ~b : !is_signed ? a % b : y == -1 ? 0 : x % y;
    case min: return (is_signed ? x < y : a < b) ? a : b;
    case max: return (is_signed ? x < y : a < b) ? b : a;
    case neg: return -a;
    case Opcode::abs: return x < 0 ? -a : a;
    case bit_and: return a & b;
    case bit_or: return a | b;
    case bit_xor: return a ^ b;
    case bit_not: return ~a;
    case shl: return shift >= 64 ? 0 : a << shift;
    case shr: return is_signed ? x >> std::min(shift, 63U) : shift >= 64 ? 0 : a >> shift;
    case prmt: return permute((b << 32) | a, c);
    case popc: return std::popcount(a);
    case clz: return std::countl_zero(a) - (64 - type.bits);
    case cas: return a == b ? c : a;
      // clang-format on
    case shf: {
      const uint64_t amount = instruction.clamps ? std::min<uint32_t>(c, 32) : c & 31;
      return instruction.reverse ? ((b << 32) | a) >> amount : ((b << 32) | a) << amount >> 32;
    }
    case bfe: {
      const auto length = static_cast<uint8_t>(std::min<uint64_t>(c & 0xff, 64));
      const uint32_t from = std::min(shift & 0xff, 63U);
      return length == 0 ? 0 : extend(is_signed ? x >> from : a >> from, {type.kind, length});
    }
    default: {  // bfi
      const uint64_t from = c & 0xff;
      if (from >= 64) return b;
      const uint64_t field = low_bits(inputs[3] & 0xff) << from;
      return (b & ~field) | ((a << from) & field);
    }
  }
}

}  // namespace

uint64_t evaluate(const Instruction& instruction, const std::array<uint64_t, 4>& inputs) {
  const Type type = instruction.type;
  const auto [a, b, c, unused] = inputs;
  switch (instruction.opcode) {
    case mov:
      return extend(a, type);
    case exch:
      return b;
    case selp:
      return c != 0 ? a : b;
    case cvt:
      return convert(instruction, a);
    case cvta:
      if (instruction.space != Space::shared) return a;
      return instruction.reverse ? a - kSharedWindow : kSharedWindow + static_cast<int32_t>(a);
    case setp: {
      const uint8_t relation = type.is_float() ? relate(to_double(a, type), to_double(b, type))
                               : type.kind == Type::signed_int
                                   ? relate<int64_t>(extend(a, type), extend(b, type))
                                   : relate(extend(a, type), extend(b, type));
      return (relation & instruction.relation) != 0 ? 1 : 0;
    }
    default:
      if (!type.is_float()) {
        const uint64_t result = on_integers(instruction, inputs);
        return instruction.wide ? result : extend(result, type);
      }
      return from_double(on_floats(instruction.opcode, type, to_double(a, type), to_double(b, type),
                                   to_double(c, type)),
                         type);
  }
}

// The NVSwitch promises no order of reduction, so this deliberately uses another order than the
// CPU.
uint64_t reduce(const Instruction& instruction, const std::vector<uint64_t>& elements) {
  Instruction step = instruction;
  step.opcode = instruction.combiner;
  step.wide = false;
  const auto fold = [&](const auto& term) {
    uint64_t result = term(elements.back());
    for (size_t i = elements.size() - 1; i-- > 0;)
      result = evaluate(step, {result, term(elements[i])});
    return result;
  };
  if (!instruction.type.paired) return fold([](uint64_t element) { return element; });

  const Type half{instruction.type.kind, 16};
  step.type = instruction.wide ? kF32 : half;
  uint64_t result = 0;
  for (const int shift : {0, 16}) {
    const uint64_t lane = fold([&](uint64_t element) {
      return from_double(to_double((element >> shift) & 0xffff, half), step.type);
    });
    result |= from_double(to_double(lane, step.type), half) << shift;
  }
  return result;
}

}  // namespace simulator::ptx
