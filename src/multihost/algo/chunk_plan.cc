// Chooses the largest chunks and the deepest pipeline that fit every host's staging memory.
#include "multihost/algo/chunk_plan.hpp"

#include "multihost/net_staging.hpp"

namespace unisono::internal {
namespace {

constexpr size_t kLeastSliceBytes = 64 << 10;
constexpr size_t kChunkBytes = HostTree::kFirstRadix * kLeastSliceBytes;
// With 4 MiB in flight, a link with a delay of 1 ms can carry 4 GB a second.
constexpr size_t kMostDepth = 8;

size_t divide_up(size_t total, size_t part) { return (total + part - 1) / part; }

// Where part `index` of `parts` nearly equal ones starts.
size_t start_of_part(size_t total, size_t parts, size_t index) {
  return (total / parts * index) + std::min(index, total % parts);
}

std::vector<Phase> phases_of(const Shape& shape, int top_level) {
  using Kind = Phase::Kind;
  std::vector<Phase> phases;
  if (shape.in.root_only) phases.push_back({Kind::from_root});
  for (int level = 1; shape.reduces && level <= top_level; ++level)
    phases.push_back({Kind::up, level});
  if (shape.out.root_only) phases.push_back({Kind::to_root});
  for (int level = top_level; !shape.out.root_only && !shape.in.per_rank && level > 0; --level)
    phases.push_back({Kind::down, level});
  return phases;
}

}  // namespace

ChunkPlan::ChunkPlan(const HostTree& tree, const Call& call, size_t longest)
    : tree_(tree),
      call_(call),
      shape_(call.shape()),
      element_(shape_.reduces ? call.element_bytes() : 1),
      count_(longest / element_),
      root_host_(shape_.rooted() ? tree.map().host_of(call.root) : -1),
      phases_(phases_of(shape_, tree.top_level())) {
  // A broadcast between two hosts has nobody to pass the data on to.
  if (shape_.in.root_only && tree.map().hosts() == 2) phases_.resize(1);
  for (size_t bytes = kChunkBytes; bytes >= element_; bytes /= 2) {
    cut(bytes);
    for (depth_ = std::min(kMostDepth, chunks()); depth_ > 0; --depth_) {
      if (fits()) return;
    }
  }
  throw Error(Code::unsupported,
              "the ranks are too scattered over the hosts. Give each host consecutive ranks");
}

void ChunkPlan::cut(size_t chunk_bytes) {
  const HostMap& map = tree_.map();
  const size_t room = chunk_bytes / element_;
  const size_t owners = map.hosts() - (shape_.in.root_only ? 1 : 0);
  const size_t most_slices = std::min<size_t>(owners, HostTree::kFirstRadix);
  if (has_blocks()) {
    const size_t window = std::clamp<size_t>(room / most_slices / map.most_ranks(), 1, count_);
    windows_ = divide_up(count_, window);
    slice_count_ = window * map.most_ranks();
    slices_ = std::clamp<size_t>(room / slice_count_, 1, owners);
    owner_groups_ = divide_up(owners, slices_);
  } else {
    windows_ = divide_up(count_, room);
    slices_ = std::clamp<size_t>(count_ / windows_ * element_ / kLeastSliceBytes, 1, most_slices);
    slice_count_ = divide_up(divide_up(count_, windows_), slices_);
  }
}

bool ChunkPlan::fits() const {
  return std::ranges::all_of(tree_.map().sizes(), [&](HostSize host) {
    return layout(host).bytes <= host.ranks * kPipelineBytes;
  });
}

// A ring needs a turn for each chunk that may use it at once. That is `depth_` chunks for each
// phase on the network that reads it, and one for each step of Pipeline::run() that writes or reads
// it.
ChunkPlan::Layout ChunkPlan::layout(HostSize host) const {
  Layout layout;
  const auto add = [&](size_t lanes, size_t turns, size_t bytes) {
    const Ring ring{layout.bytes, divide_up(bytes, kCacheLine) * kCacheLine, turns};
    layout.bytes += lanes * turns * ring.bytes;
    return ring;
  };
  const size_t wide = !shape_.reduces           ? 0
                      : call_.custom != nullptr ? element_
                                                : size_of(accumulator_of(call_.dtype));
  const size_t count = slices_ * slice_count_;
  const size_t result_phases = phases_.size() - (shape_.reduces ? tree_.top_level() : 0);
  const size_t stages = is_direct(host.ranks) ? 0 : 1;
  layout.work = add(1, depth_ + 1, tree_.most_partials_held(slices_) * slice_count_ * wide);
  layout.inputs =
      add(shape_.reduces && host.ranks > host.pieces ? host.ranks : 0, 2, count * element_);
  layout.partials = add(stages * host.pieces, depth_ + 2, count * wide);
  // In a reduce, the hosts other than the root's have no output to put a result in.
  layout.results =
      add(shape_.out.root_only ? 1 : stages, (result_phases * depth_) + 3, count * element_);
  return layout;
}

ConstBytes ChunkPlan::window_of(int rank, const Chunk& chunk) const {
  return window(shape_.in.per_rank ? call_.in.block(rank) : ConstBytes(call_.out.block(rank)),
                chunk.offset, chunk.window_bytes);
}

Chunk ChunkPlan::chunk(size_t index) const {
  const HostMap& map = tree_.map();
  if (has_blocks()) {
    const size_t bytes = slice_count_ / map.most_ranks() * element_;
    Chunk chunk{index / owner_groups_ * bytes, bytes, {}};
    const auto first = static_cast<int>(index % owner_groups_ * slices_);
    for (int host = first; host < std::min(first + static_cast<int>(slices_), map.hosts());
         ++host) {
      Slice slice{host, host == first ? 0 : chunk.count(), 0};
      for (const int rank : map.ranks_on(host))
        slice.count += window_of(rank, chunk).size() / element_;
      chunk.slices.push_back(slice);
    }
    return chunk;
  }

  const size_t start = start_of_part(count_, windows_, index);
  const size_t count = start_of_part(count_, windows_, index + 1) - start;
  Chunk chunk{start * element_, count * element_, {}};
  // The owners change from chunk to chunk. The root of a broadcast has enough to send already.
  const bool skips_root = shape_.in.root_only;
  const size_t first_owner = index % ((map.hosts() - (skips_root ? 1 : 0)) / slices_) * slices_;
  for (size_t slice = 0; slice < slices_; ++slice) {
    const auto owner = static_cast<int>(first_owner + slice);
    const size_t first = start_of_part(count, slices_, slice);
    chunk.slices.push_back({owner + (skips_root && owner >= root_host_ ? 1 : 0), first,
                            start_of_part(count, slices_, slice + 1) - first});
  }
  return chunk;
}

}  // namespace unisono::internal
