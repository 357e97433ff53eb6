// What identifies a call: its name in error messages, and the hashes of its label and shape.
#include "core/call.hpp"

#include <fmt/format.h>

#include "core/token.hpp"

namespace unisono::internal {

uint64_t hash_label(std::string_view label) {
  uint64_t hash = label.size();
  for (size_t at = 0; at < label.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    label.copy(reinterpret_cast<char*>(&word), sizeof(word), at);
    hash = scramble(hash) + word;
  }
  return scramble(hash);
}

uint32_t hash_dimensions(std::span<const int64_t> dimensions) {
  uint64_t hash = 0;
  int count = 0;
  for (const int64_t length : dimensions) {
    if (length == 0) return 0;
    if (length == 1) continue;
    hash = scramble(hash + length);
    ++count;
  }
  return count < 2 ? 0 : 1 + (hash % ((1 << kDimensionsHashBits) - 1));
}

std::string name_call(Collective collective, uint64_t number) {
  return fmt::format("{} #{}", shape_of(collective).name, number);
}

}  // namespace unisono::internal
