// Names and properties of the public enumerations.
#include <array>

#include <unisono/error.hpp>
#include <unisono/options.hpp>
#include <unisono/types.hpp>
#include <unisono/version.hpp>

namespace unisono {
namespace {

template <class Enum, size_t kCount>
std::string_view name_of(Enum value, const std::array<const char*, kCount>& names) {
  const auto index = static_cast<size_t>(value);
  return index < kCount ? names[index] : "unknown";
}

}  // namespace

std::string_view abi3::version() noexcept { return UNISONO_VERSION; }

std::string_view abi3::to_string(DType dtype) noexcept {
  return name_of(
      dtype, std::array{"boolean", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f8e4m3fn",
                        "f8e5m2", "f16", "bf16", "f32", "f64", "c64", "c128"});
}

std::string_view abi3::to_string(Op op) noexcept {
  return name_of(op,
                 std::array{"sum", "prod", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"});
}

std::string_view abi3::to_string(Code code) noexcept {
  return name_of(code, std::array{"invalid_argument", "unsupported", "mismatch", "timeout",
                                  "peer_lost", "aborted", "out_of_memory", "system"});
}

std::string_view abi3::to_string(Algorithm algorithm) noexcept {
  return name_of(algorithm, std::array{"auto", "inline", "one-shot", "two-shot", "direct", "vendor",
                                       "multimem"});
}

bool abi3::is_supported(DType dtype, Op op) noexcept {
  if (size_of(dtype) == 0) return false;
  const bool integer = dtype <= DType::u64;
  switch (op) {
    case Op::sum:
    case Op::prod:
      return true;
    case Op::min:
    case Op::max:
      return dtype != DType::c64 && dtype != DType::c128;
    case Op::avg:
      return !integer;
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor:
      return integer;
  }
  return false;
}

}  // namespace unisono
