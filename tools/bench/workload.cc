#include "bench/workload.hpp"

#include <algorithm>
#include <cstring>

namespace unisono::tools {
namespace {

using internal::Bytes;
using internal::Collective;
using internal::window;

// Inputs repeat with this period, which keeps the reference cheap. It is prime, so data that lands
// a chunk or a slice away from its place is still caught.
constexpr size_t kPeriod = 251;
constexpr int kRoot = 0;

Bytes bytes_of(Buffer buffer) { return {static_cast<std::byte*>(buffer.data()), buffer.bytes()}; }

}  // namespace

double Task::bus_factor(int ranks) const {
  const double others = static_cast<double>(ranks - 1) / ranks;
  if (collective == Collective::all_reduce) return 2 * others;
  return shape().in.per_rank || shape().out.per_rank ? others : 1;
}

Workload::Workload(Communicator& comm, const Task& task, size_t bytes)
    : comm_(comm), task_(task), rank_(comm.rank()), size_(comm.size()) {
  const size_t in_blocks = task.shape().in.per_rank ? size_ : 1;
  const size_t out_blocks = task.shape().out.per_rank ? size_ : 1;
  const size_t blocks = std::max(in_blocks, out_blocks);
  block_count_ = task.collective == Collective::barrier ? 0 : bytes / size_of(task.dtype) / blocks;
  if (task.in_place) {
    const Buffer whole = allocate(blocks * block_count_);
    in_ = in_blocks == blocks ? whole : block(whole, rank_);
    out_ = out_blocks == blocks ? whole : block(whole, rank_);
  } else {
    in_ = allocate(in_blocks * block_count_);
    out_ = allocate(out_blocks * block_count_);
  }
}

Buffer Workload::allocate(size_t count) {
  if (task_.symmetric) return symmetric_.emplace_back(comm_.allocate(count, task_.dtype)).buffer();
  return ordinary_.emplace_back(Collectives().allocate(count * size_of(task_.dtype)))
      .as(task_.dtype);
}

Buffer Workload::block(Buffer whole, int index) const {
  return whole.slice(index * block_count_, block_count_);
}

reference::Data Workload::pattern(int rank, int block) const {
  return reference::random_values(task_.dtype, kPeriod,
                                  (static_cast<uint64_t>(rank) * size_) + block);
}

reference::Data Workload::expected(int block) const {
  const internal::Shape& shape = task_.shape();
  const int ours = shape.in.per_rank ? rank_ : 0;
  if (shape.reduces) {
    std::vector<reference::Data> inputs;
    inputs.reserve(size_);
    for (int rank = 0; rank < size_; ++rank) inputs.push_back(pattern(rank, ours));
    return reference::reduce(task_.dtype, task_.op, inputs);
  }
  if (shape.out.per_rank) return pattern(block, ours);
  return pattern(shape.in.root_only ? kRoot : previous(), ours);
}

void Workload::reset() {
  std::ranges::fill(bytes_of(out_), std::byte{0x5a});
  for (int index = 0; index < (task_.shape().in.per_rank ? size_ : 1); ++index) {
    const reference::Data period = pattern(rank_, index);
    const Bytes all = bytes_of(block(in_, index));
    for (size_t at = 0; at < all.size(); at += period.size()) {
      std::memcpy(&all[at], period.data(), window(all, at, period.size()).size());
    }
  }
}

void Workload::call() {
  if (task_.sendrecv) {
    comm_.group({Transfer::send(in_, next()), Transfer::recv(out_, previous())});
    return;
  }
  switch (task_.collective) {
      // clang-format off
    case Collective::all_reduce:     comm_.all_reduce(in_, out_, task_.op); break;
    case Collective::reduce:         comm_.reduce(in_, out_, kRoot, task_.op); break;
    case Collective::reduce_scatter: comm_.reduce_scatter(in_, out_, task_.op); break;
    case Collective::all_gather:     comm_.all_gather(in_, out_); break;
    case Collective::all_to_all:     comm_.all_to_all(in_, out_); break;
    case Collective::broadcast:      comm_.broadcast(in_, out_, kRoot); break;
    case Collective::gather:         comm_.gather(in_, out_, kRoot); break;
    case Collective::scatter:        comm_.scatter(in_, out_, kRoot); break;
    case Collective::permute:        comm_.permute(in_, out_, previous(), {next()}); break;
    default:                         comm_.barrier();
      // clang-format on
  }
}

size_t Workload::count_wrong() const {
  if (task_.shape().out.root_only && rank_ != kRoot) return 0;
  size_t wrong = 0;
  for (int index = 0; index < (task_.shape().out.per_rank ? size_ : 1); ++index) {
    const reference::Data period = expected(index);
    const Bytes all = bytes_of(block(out_, index));
    for (size_t at = 0; at < all.size(); at += period.size()) {
      const Bytes part = window(all, at, period.size());
      wrong += reference::count_differences(task_.dtype, part, {period.data(), part.size()});
    }
  }
  return wrong;
}

}  // namespace unisono::tools
