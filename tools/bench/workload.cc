#include "bench/workload.hpp"

#include <algorithm>
#include <cstring>

#include "os/cpu.hpp"

namespace unisono::tools {
namespace {

using internal::Bytes;
using internal::bytes_of;
using internal::Collective;
using internal::window;

// Inputs repeat with this period, which keeps the reference cheap. It is prime, so data that lands
// a chunk or a slice away from its place is still caught.
constexpr size_t kPeriod = 251;
constexpr int kRoot = 0;

}  // namespace

double Task::bus_factor(int ranks) const {
  const double others = static_cast<double>(ranks - 1) / ranks;
  if (collective == Collective::all_reduce) return 2 * others;
  return shape().in.per_rank || shape().out.per_rank ? others : 1;
}

Workload::Workload(Communicator& comm, const Task& task, size_t bytes)
    : comm_(comm), task_(task), rank_(comm.rank()), size_(comm.size()) {
  if (task.gpu) {
    stream_ = internal::GpuStream::create(*task.gpu);
    executor_ = on(stream_->handle());
  }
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
  if (task_.symmetric) {
    return symmetric_
        .emplace_back(task_.gpu ? comm_.allocate_on_device(count, task_.dtype)
                                : comm_.allocate(count, task_.dtype))
        .buffer();
  }
  const Collectives platform(task_.gpu ? "cuda" : "host");
  return ordinary_
      .emplace_back(platform.allocate(count * size_of(task_.dtype), task_.gpu.value_or(0)))
      .as(task_.dtype);
}

Buffer Workload::block(Buffer whole, int index) const {
  return whole.slice(index * block_count_, block_count_);
}

reference::Data Workload::pattern(int rank, int block) const {
  // NCCL and NVSHMEM add in an order of their own.
  const auto values = task_.gpu ? reference::exact_values : reference::random_values;
  return values(task_.dtype, kPeriod, (static_cast<uint64_t>(rank) * size_) + block);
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
  const auto fill = [&](Buffer buffer, const reference::Data& period) {
    if (!stream_) return reference::tile(period, bytes_of(buffer));
    reference::Data copy(buffer.bytes());
    reference::tile(period, copy);
    stream_->copy(copy, buffer.data());
  };
  fill(out_, reference::Data(4096, std::byte{0x5a}));
  for (int index = 0; index < (task_.shape().in.per_rank ? size_ : 1); ++index)
    fill(block(in_, index), pattern(rank_, index));
}

void Workload::finish() const {
  if (!stream_) return;
  stream_->synchronize();
  if (const auto error = comm_.health().error) throw Error(*error);
}

void Workload::capture(size_t calls) {
  replay_ = stream_->capture([&] {
    for (size_t i = 0; i < calls; ++i) call();
  });
}

// Touching one byte of a cache line moves the whole line. The input keeps its values.
void Workload::call() {
  if (replay_) return replay_();
  if (!task_.fresh) return start();
  auto* in = static_cast<volatile char*>(in_.data());
  for (size_t at = 0; at < in_.bytes(); at += internal::kCacheLine) in[at] = char{in[at]};
  start();
  const auto* out = static_cast<const volatile char*>(out_.data());
  for (size_t at = 0; at < out_.bytes(); at += internal::kCacheLine) std::ignore = char{out[at]};
}

void Workload::start() const {
  if (task_.sendrecv) {
    comm_.group({Transfer::send(in_, next()), Transfer::recv(out_, previous())}, executor_);
    return;
  }
  switch (task_.collective) {
      // clang-format off
    case Collective::all_reduce:     comm_.all_reduce(in_, out_, task_.op, executor_); break;
    case Collective::reduce:         comm_.reduce(in_, out_, kRoot, task_.op, executor_); break;
    case Collective::reduce_scatter: comm_.reduce_scatter(in_, out_, task_.op, executor_); break;
    case Collective::all_gather:     comm_.all_gather(in_, out_, executor_); break;
    case Collective::all_to_all:     comm_.all_to_all(in_, out_, executor_); break;
    case Collective::broadcast:      comm_.broadcast(in_, out_, kRoot, executor_); break;
    case Collective::gather:         comm_.gather(in_, out_, kRoot, executor_); break;
    case Collective::scatter:        comm_.scatter(in_, out_, kRoot, executor_); break;
    case Collective::permute:        comm_.permute(in_, out_, previous(), {next()}, executor_); break;
    default:                         comm_.barrier(executor_);
      // clang-format on
  }
}

size_t Workload::count_wrong() const {
  if (task_.shape().out.root_only && rank_ != kRoot) return 0;
  size_t wrong = 0;
  for (int index = 0; index < (task_.shape().out.per_rank ? size_ : 1); ++index) {
    const reference::Data period = expected(index);
    Bytes all = bytes_of(block(out_, index));
    reference::Data copy(stream_ ? all.size() : 0);
    if (stream_) stream_->copy(std::exchange(all, copy), copy.data());
    for (size_t at = 0; at < all.size(); at += period.size()) {
      const Bytes part = window(all, at, period.size());
      wrong += reference::count_differences(task_.dtype, part, {period.data(), part.size()});
    }
  }
  return wrong;
}

}  // namespace unisono::tools
