#pragma once

#include <string_view>

namespace unisono::internal {

// Throws `invalid_argument` if either is past its limit in Store.
void check_entry(std::string_view key, std::string_view value = {});

// Throws `invalid_argument` unless the token of a TCP store has 1 byte to 1 KiB.
void check_token(std::string_view token);

}  // namespace unisono::internal
