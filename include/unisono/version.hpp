#pragma once

#include <string_view>

#include <unisono/export.h>

namespace unisono::inline abi3 {

/// The version of the loaded library, as "major.minor.patch".
UNISONO_API std::string_view version() noexcept;

}  // namespace unisono::inline abi3
