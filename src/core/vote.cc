// Finds the majority value among the ranks, and words the `mismatch` error.
#include "core/vote.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include <fmt/format.h>

#include "core/errors.hpp"

namespace unisono::internal {

bool values_differ(ValueOfRank value_of, int size) {
  std::optional<uint64_t> first;
  for (int rank = 0; rank < size; ++rank) {
    const std::optional<uint64_t> value = value_of(rank);
    if (!first) first = value;
    if (value && value != first) return true;
  }
  return false;
}

Error mismatch_with_majority(ValueOfRank value_of, int size, const std::string& prefix,
                             FunctionRef<std::string(uint64_t)> says) {
  constexpr size_t kMostShown = 4;
  std::map<uint64_t, std::vector<int>> ranks_by_value;
  for (int rank = 0; rank < size; ++rank) {
    if (const auto value = value_of(rank)) ranks_by_value[*value].push_back(rank);
  }
  const auto majority = std::ranges::max_element(ranks_by_value, {}, [](const auto& entry) {
    return std::pair(entry.second.size(), -entry.second.front());
  });
  std::string text = prefix;
  std::vector<int> minority;
  size_t shown = 0;
  for (const auto& [value, ranks] : ranks_by_value) {
    if (value == majority->first) continue;
    minority.insert(minority.end(), ranks.begin(), ranks.end());
    if (++shown <= kMostShown) text += fmt::format("{} {}, ", name_ranks(ranks), says(value));
  }
  if (shown > kMostShown) text += "others differ too, ";
  text += fmt::format("{} {}", name_ranks(majority->second), says(majority->first));
  return {Code::mismatch, text, minority};
}

void require_same_array(FunctionRef<ArrayRequest(int rank)> requests, int size,
                        const std::string& prefix) {
  const auto require = [&](uint64_t ArrayRequest::* field,
                           FunctionRef<std::string(uint64_t)> says) {
    const auto value_of = [&](int rank) { return requests(rank).*field; };
    if (values_differ(value_of, size)) throw mismatch_with_majority(value_of, size, prefix, says);
  };
  require(&ArrayRequest::dtype, [](uint64_t dtype) {
    return fmt::format("passed dtype {}", to_string(static_cast<DType>(dtype)));
  });
  require(&ArrayRequest::count, [](uint64_t count) { return "passed " + name_elements(count); });
}

}  // namespace unisono::internal
