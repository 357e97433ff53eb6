// Finding a duplicate in a list.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

namespace unisono::internal {

// Returns the least value that occurs more than once, if any. Sorts `values`.
template <class T>
std::optional<T> find_repeat(std::vector<T>& values) {
  std::ranges::sort(values);
  const auto twice = std::ranges::adjacent_find(values);
  return twice == values.end() ? std::nullopt : std::optional(*twice);
}

}  // namespace unisono::internal
