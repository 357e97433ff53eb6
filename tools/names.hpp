// Parses names on the command line, ignoring case, dashes and underscores. For an unknown name,
// each function throws `invalid_argument` with `flag`, the text and the accepted names.
#pragma once

#include <span>
#include <string_view>

#include <unisono/options.hpp>
#include <unisono/types.hpp>

namespace unisono::tools {

// The index of `text` in `names`.
size_t parse_choice(std::string_view flag, std::string_view text,
                    std::span<const std::string_view> names);

DType parse_dtype(std::string_view flag, std::string_view text);
Op parse_op(std::string_view flag, std::string_view text);
Algorithm parse_algorithm(std::string_view flag, std::string_view text);

// A number of ranks for one host.
int parse_ranks(std::string_view flag, std::string_view text);

}  // namespace unisono::tools
