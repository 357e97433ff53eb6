// Walks the tree a tile at a time, so that partial results stay in the caches.
#include "reduce/custom.hpp"

#include <array>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "reduce/float_mode.hpp"

namespace unisono::internal {
namespace {

struct alignas(64) CustomTile {
  std::array<std::byte, 16 << 10> bytes;
};

struct CustomTree {
  // Returns where the node's value is: in `out`, unless the node is a single source.
  const std::byte* value_of(std::span<const Subtree> parts,
                            std::span<const std::byte* const> sources, std::byte* out) const {
    if (sources.size() == 1) return sources[0] + offset;
    const size_t left = parts.empty() ? std::bit_floor(sources.size() - 1) : parts_on_left(parts);
    const size_t left_parts = std::min(left, parts.size());
    std::array<CustomTile, 2> halves;
    custom.combine(
        value_of(parts.first(left_parts), sources.first(left), halves[0].bytes.data()),
        value_of(parts.subspan(left_parts), sources.subspan(left), halves[1].bytes.data()), out,
        count);
    return out;
  }

  const CustomOp& custom;
  size_t offset;
  size_t count;
};

}  // namespace

void reduce_custom(const CustomOp& custom, std::span<const Subtree> parts,
                   std::span<const std::byte* const> sources, size_t offset,
                   std::span<const Destination> destinations, size_t bytes) try {
  const DefaultFloatMode mode;
  const bool is_in_place = std::ranges::any_of(
      sources, [&](const std::byte* source) { return source + offset == destinations[0].data; });
  CustomTile tile;
  const size_t step = sizeof(tile) - (sizeof(tile) % custom.element_bytes);
  for (size_t done = 0; done < bytes; done += step) {
    const size_t now = std::min(step, bytes - done);
    const std::byte* result =
        CustomTree{custom, offset + done, now / custom.element_bytes}.value_of(
            parts, sources, is_in_place ? tile.bytes.data() : destinations[0].data + done);
    for (const Destination& to : destinations) copy({result, now}, to.data + done, to.caching);
  }
} catch (...) {
  throw Error(Code::aborted, fmt::format("its reduction {} threw: {}", quote(custom.name, 80),
                                         current_error().what()));
}

}  // namespace unisono::internal
