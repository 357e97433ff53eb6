// Names and properties of the public enumerations.
#include <array>
#include <map>
#include <mutex>

#include <unisono/error.hpp>
#include <unisono/options.hpp>
#include <unisono/types.hpp>
#include <unisono/version.hpp>

#include "core/call.hpp"

namespace unisono {
namespace {

template <class Enum, size_t kCount>
std::string_view name_of(Enum value, const std::array<const char*, kCount>& names) {
  const auto index = static_cast<size_t>(value);
  return index < kCount ? names[index] : "unknown";
}

// The names of the opaque types that this process has made. Never destroyed, nor is any name.
struct OpaqueNames {
  static OpaqueNames& get() {
    static auto* const names = new OpaqueNames();
    return *names;
  }

  std::mutex mutex;
  std::map<DType, std::string> by_dtype;
};

}  // namespace

DType abi3::opaque_dtype(std::string_view name) {
  const auto dtype = static_cast<DType>(0x100 + (internal::hash_label(name) % 0xff00));
  const std::scoped_lock lock(OpaqueNames::get().mutex);
  return OpaqueNames::get().by_dtype.try_emplace(dtype, name).first->first;
}

std::string_view abi3::version() noexcept { return UNISONO_VERSION; }

std::string_view abi3::to_string(DType dtype) noexcept {
  if (is_opaque(dtype)) {
    const std::scoped_lock lock(OpaqueNames::get().mutex);
    const auto& names = OpaqueNames::get().by_dtype;
    return names.contains(dtype) ? std::string_view(names.find(dtype)->second) : "another type";
  }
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
                                       "multimem", "inline-two-shot"});
}

bool abi3::is_supported(DType dtype, Op op) noexcept {
  if (size_of(dtype) == 0 || is_opaque(dtype)) return false;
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
