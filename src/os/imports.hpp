// Redirects the calls that one shared library makes to another.
#pragma once

#include <string_view>

namespace unisono::internal {

// Makes the library that holds the address `inside` call `replacement` in place of the imported
// function `name`, by rewriting its global offset table. No other library is affected. Returns
// false if the library has no such import, or the table cannot be written.
bool redirect_import(const void* inside, std::string_view name, const void* replacement);

}  // namespace unisono::internal
