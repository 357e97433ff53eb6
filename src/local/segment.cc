#include "local/segment.hpp"

#include <algorithm>
#include <bit>

#include "base/cpu.hpp"
#include "base/shared_by_id.hpp"
#include "base/unix_socket.hpp"

namespace unisono::internal {
namespace {

constexpr size_t kPage = 4096;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

Blueprint Blueprint::for_ranks(int size) {
  check_fits_one_host(size);
  // Both stages and the data that passes through them should fit the second-level cache. With many
  // ranks, though, each one's share of a stage must stay long enough to pay for its round.
  constexpr size_t kLeastShare = 16 << 10;
  constexpr size_t kLeast = 64 << 10;
  constexpr size_t kMost = 1 << 20;
  const size_t wanted = std::max(caches().level2_bytes / 4, size * kLeastShare);
  return {random_token(), size, round_up(std::clamp(wanted, kLeast, kMost), kPage)};
}

Segment::Offsets::Offsets(const Blueprint& blueprint) {
  constexpr size_t kRingsBytes = 1 << 20;
  const auto ranks = static_cast<size_t>(blueprint.size);
  cell_bytes = std::min(std::bit_floor(kRingsBytes / (ranks * kRingCells)), kPage);
  seats = sizeof(Header) + (2 * ranks * sizeof(Flag));
  areas = round_up(seats + (ranks * sizeof(Seat)), kPage);
  channels = 2 * blueprint.stage_bytes;
  receipts = channels + (kChannels * sizeof(Channel));
  rings = round_up(receipts + (ranks * sizeof(Receipt)), kPage);
  area_bytes = round_up(rings + (ranks * kRingCells * cell_bytes), kPage);
  end = areas + (ranks * area_bytes);
}

Segment::Segment(const Blueprint& blueprint, Fd memory)
    : blueprint_(blueprint),
      offsets_(blueprint),
      memory_(std::move(memory)),
      mapping_(memory_, offsets_.end) {}

std::shared_ptr<Segment> Segment::create(const Blueprint& blueprint, Sharing sharing) {
  return shared_by_id<Segment>(blueprint.id, [&] {
    Fd memory = sharing == Sharing::processes ? create_memfd(Offsets(blueprint).end) : Fd();
    return std::make_shared<Segment>(blueprint, std::move(memory));
  });
}

std::shared_ptr<Segment> Segment::open(const Blueprint& blueprint, Fd memory) {
  return shared_by_id<Segment>(blueprint.id, [&] {
    require_delivered(memory);
    return std::make_shared<Segment>(blueprint, std::move(memory));
  });
}

}  // namespace unisono::internal
