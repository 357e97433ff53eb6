// Restates a reduction for NCCL and NVSHMEM, which have no booleans and no complex numbers.
#pragma once

#include <unisono/options.hpp>

#include "core/call.hpp"
#include "core/errors.hpp"

namespace unisono::internal {

struct Reduction {
  static Reduction of(const Call& call) {
    using enum Op;
    const Op op = call.op;
    if (call.dtype == DType::boolean) {
      const bool any = op == sum || op == max || op == bit_or;
      return {DType::u8, op == bit_xor ? bit_xor : any ? max : min};
    }
    if (op != prod && call.dtype == DType::c64) return {DType::f32, op};
    if (op != prod && call.dtype == DType::c128) return {DType::f64, op};
    return {call.dtype, op};
  }

  DType dtype;
  Op op;
};

// Throws `unsupported` if the library lacks the reduction (`has_it` is false), or if
// Options::reproducible rules it out. That option allows only integers and booleans, which give the
// same bits in any order.
inline void require_reduction(std::string_view library, bool has_it, const Call& call,
                              const Options& options) {
  if (has_it && (!options.reproducible || call.dtype <= DType::u64)) return;
  throw Error(
      Code::unsupported,
      fmt::format("{} has no {} of {}{}", library, to_string(call.op), to_string(call.dtype),
                  has_it ? " that gives the CPU's bits, as Options::reproducible asks" : ""));
}

}  // namespace unisono::internal
