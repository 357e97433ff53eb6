#include "names.hpp"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <unisono/error.hpp>

#include "core/limits.hpp"
#include "core/text.hpp"

namespace unisono::tools {
namespace {

std::string simplify(std::string_view text) {
  std::string simple = internal::lowercase(text);
  std::erase_if(simple, [](char c) { return c == '-' || c == '_' || c == ' '; });
  return simple;
}

// The enumerators run from 0 to `last`.
template <class Enum>
Enum parse_enum(std::string_view flag, std::string_view text, Enum last,
                std::initializer_list<std::pair<std::string_view, Enum>> aliases) {
  for (const auto& [alias, value] : aliases) {
    if (alias == simplify(text)) return value;
  }
  std::vector<std::string_view> names;
  for (int i = 0; i <= static_cast<int>(last); ++i)
    names.push_back(to_string(static_cast<Enum>(i)));
  return static_cast<Enum>(parse_choice(flag, text, names));
}

}  // namespace

size_t parse_choice(std::string_view flag, std::string_view text,
                    std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, simplify(text), simplify);
  if (found == names.end()) {
    throw Error(Code::invalid_argument,
                fmt::format("{}: '{}' is not one of {}", flag, text, fmt::join(names, ", ")));
  }
  return found - names.begin();
}

DType parse_dtype(std::string_view flag, std::string_view text) {
  using enum DType;
  return parse_enum(flag, text, c128,
                    {{"bool", boolean},    {"int8", i8},           {"uint8", u8},
                     {"byte", u8},         {"int16", i16},         {"uint16", u16},
                     {"int32", i32},       {"int", i32},           {"uint32", u32},
                     {"int64", i64},       {"long", i64},          {"uint64", u64},
                     {"f8e4m3", f8e4m3fn}, {"fp8e4m3", f8e4m3fn},  {"float8e4m3fn", f8e4m3fn},
                     {"fp8e5m2", f8e5m2},  {"float8e5m2", f8e5m2}, {"float16", f16},
                     {"fp16", f16},        {"half", f16},          {"bfloat16", bf16},
                     {"float32", f32},     {"fp32", f32},          {"float", f32},
                     {"float64", f64},     {"fp64", f64},          {"double", f64},
                     {"complex64", c64},   {"complex128", c128}});
}

Op parse_op(std::string_view flag, std::string_view text) {
  using enum Op;
  return parse_enum(flag, text, bit_xor,
                    {{"add", sum},
                     {"product", prod},
                     {"minimum", min},
                     {"maximum", max},
                     {"mean", avg},
                     {"average", avg},
                     {"and", bit_and},
                     {"band", bit_and},
                     {"or", bit_or},
                     {"bor", bit_or},
                     {"xor", bit_xor},
                     {"bxor", bit_xor}});
}

Algorithm parse_algorithm(std::string_view flag, std::string_view text) {
  return parse_enum(flag, text, Algorithm::inlined_two_shot,
                    {{"automatic", Algorithm::automatic}, {"inlined", Algorithm::inlined}});
}

int parse_ranks(std::string_view flag, std::string_view text) {
  return internal::parse_int(flag, text, 1, internal::kMaxRanksPerHost);
}

}  // namespace unisono::tools
