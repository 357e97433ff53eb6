// Sizes, creates and maps a segment, and the later parts of its file.
#include "shm/segment.hpp"

#include <algorithm>
#include <bit>

#include "core/text.hpp"
#include "net/descriptor_passing.hpp"
#include "os/cpu.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {
namespace {

constexpr size_t kPage = 4096;
// A mapping must start on a page boundary, and AArch64 pages may be this large.
constexpr size_t kLargestPage = 64 << 10;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

SegmentSpec SegmentSpec::for_ranks(int size, const Options& options) {
  check_fits_one_host(size);
  // Both stages (or the pair buffers), and the data that passes through them, should fit the L2
  // cache. With many ranks, though, each rank's share of a stage must stay large enough to pay for
  // the synchronisation of a round.
  constexpr size_t kLeastShare = 16 << 10;
  constexpr size_t kLeast = 256 << 10;
  constexpr size_t kMost = 768 << 10;
  // A rank that brings threads has several L2 caches, and needs enough work in a round to divide.
  const bool has_threads = options.parallel_for && allowed_cpus().size() > 1;
  const size_t wanted =
      has_threads ? kMost : std::max(caches().level2_bytes / 4, size * kLeastShare);
  return {random_token(), size, round_up(std::clamp(wanted, kLeast, kMost), kPage)};
}

Segment::Offsets::Offsets(const SegmentSpec& spec) {
  constexpr size_t kRingsBytes = 1 << 20;
  const auto ranks = static_cast<size_t>(spec.size);
  cell_bytes = std::min(std::bit_floor(kRingsBytes / (ranks * kRingCells)), kPage);
  states = states_offset(ranks);
  small_stages = round_up(states + (ranks * sizeof(RankState)), kPage);
  areas = small_stages + (2 * ranks * kSmallStageBytes);
  fifos = 3 * spec.stage_bytes;
  // A rank's memory stays under 4 MiB.
  const bool has_room = fifos + (ranks * kRingCells * cell_bytes) <= (1856 << 10);
  fifo_bytes = has_room ? 256 << 10 : 64 << 10;
  receipts = fifos + ((kFifos + kStreamFifos) * (sizeof(Fifo) + fifo_bytes));
  rings = round_up(receipts + (ranks * sizeof(Receipt)), kPage);
  area_bytes = round_up(rings + (ranks * kRingCells * cell_bytes), kPage);
  end = round_up(areas + (ranks * area_bytes), kLargestPage);
}

Segment::Segment(const SegmentSpec& spec, Sharing sharing, Fd memory, size_t start)
    : spec_(spec),
      offsets_(spec),
      sharing_(sharing),
      memory_(std::move(memory)),
      start_(start),
      mapping_(memory_, offsets_.end, start) {
  header().local_size = size();
  header().version = kProtocolVersion;
}

std::shared_ptr<Segment> Segment::create(const SegmentSpec& spec, Sharing sharing) {
  return shared_by_id<Segment>(spec.id, [&] {
    return std::make_shared<Segment>(spec, sharing, create_memfd(Offsets(spec).end, kSegmentLabel));
  });
}

std::shared_ptr<Segment> Segment::open(const SegmentSpec& spec, Fd memory) {
  return shared_by_id<Segment>(spec.id, [&] {
    require_delivered(memory);
    return std::make_shared<Segment>(spec, Sharing::processes, std::move(memory));
  });
}

std::byte* Segment::extension(size_t bytes) {
  const std::scoped_lock lock(extension_mutex_);
  if (extension_.data() == nullptr) {
    const size_t start = start_ + offsets_.end;
    grow_memfd(memory_, start + round_up(bytes, kLargestPage));
    extension_ = Mapping(memory_, round_up(bytes, kLargestPage), start);
  }
  return extension_.data();
}

std::shared_ptr<Segment> Segment::successor(int size) {
  const SegmentSpec next{digest(to_hex(spec_.id)), size, stage_bytes()};
  const size_t start = start_ + offsets_.end + extension_.bytes();
  return shared_by_id<Segment>(next.id, [&] {
    grow_memfd(memory_, start + Offsets(next).end);
    header().successor_at = start;
    return std::make_shared<Segment>(next, sharing_, duplicate(memory_), start);
  });
}

void Segment::discard() const { discard_pages(memory_, start_, offsets_.end + extension_.bytes()); }

}  // namespace unisono::internal
