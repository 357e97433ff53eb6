#include "support/trial.hpp"

#include <algorithm>
#include <cstring>

#include <gtest/gtest.h>

#include "core/token.hpp"

namespace unisono::test {
namespace {

using internal::Bytes;
using internal::bytes_of;
using internal::scramble;
using reference::Data;
using reference::tile;

// Longer inputs repeat, which keeps the reference cheap. A prime, so that it divides no chunk.
constexpr size_t kPeriod = 509;
constexpr size_t kGuard = 80;
constexpr int kJunk = 0xa5;

enum Purpose : uint64_t { kValues, kCounts, kRoot, kPairs, kOffsets };

thread_local SymmetricTrials* symmetric = nullptr;

}  // namespace

SymmetricTrials::SymmetricTrials(Communicator& comm, size_t bytes)
    : arena(comm.allocate<std::byte>(bytes)) {
  symmetric = this;
}

SymmetricTrials::~SymmetricTrials() { symmetric = nullptr; }

std::vector<Collective> all_collectives() {
  std::vector<Collective> all;
  for (size_t i = 0; i <= static_cast<size_t>(Collective::barrier); ++i) {
    all.push_back(static_cast<Collective>(i));
  }
  return all;
}

Scenario Scenario::random(uint64_t seed, size_t most_bytes) {
  uint64_t state = scramble(seed);
  const auto below = [&](size_t end) { return scramble(++state) % end; };
  const auto any_of = [&](const auto& choices) { return choices[below(choices.size())]; };
  Scenario scenario{.collective = any_of(all_collectives()),
                    .dtype = any_of(reference::all_dtypes()),
                    .seed = seed};
  do {
    scenario.op = any_of(reference::all_ops());
  } while (!is_supported(scenario.dtype, scenario.op));
  // Every order of magnitude is as likely as any other.
  scenario.count =
      below((most_bytes >> below(std::bit_width(most_bytes))) + 16) / size_of(scenario.dtype);
  scenario.in_place = below(2) == 0;
  scenario.uneven = below(2) == 0;
  scenario.hostile = below(4) == 0;
  return scenario;
}

std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
  return out << shape_of(scenario.collective).name << " of " << scenario.count << ' '
             << to_string(scenario.dtype) << ' ' << to_string(scenario.op)
             << (scenario.in_place ? ", in place" : "") << (scenario.uneven ? ", uneven" : "")
             << (scenario.hostile ? ", hostile" : "") << ", seed " << scenario.seed;
}

Trial::Trial(const Scenario& scenario, int rank, int size)
    : scenario_(scenario),
      shape_(shape_of(scenario.collective)),
      rank_(rank),
      size_(size),
      root_(static_cast<int>(draw(kRoot) % size)),
      listed_(scenario.uneven && shape_.uneven()) {
  const bool sends = !shape_.in.root_only || rank == root_;
  const bool receives = !shape_.out.root_only || rank == root_;
  const bool shares = scenario.in_place && sends && receives;
  if (receives && (!shares || shape_.out.per_rank))
    out_ = allocate_blocks(shape_.out.per_rank, true);
  if (shares && shape_.out.per_rank) {
    in_ = shape_.in.per_rank ? out_ : std::vector{out_[rank]};
  } else if (sends) {
    in_ = allocate_blocks(shape_.in.per_rank, false);
    if (shares) out_ = {in_[shape_.in.per_rank ? rank : 0]};
  }
  for (int to = 0; to < std::ssize(in_); ++to) tile(period(rank, to), bytes_of(in_[to]));
  for (Region& region : regions_) region.before.assign(region.actual.begin(), region.actual.end());
  for (int peer = 0; peer < size; ++peer) {
    if (source_of(peer) == rank) targets_.push_back(peer);
  }
}

uint64_t Trial::draw(uint64_t purpose, int a, int b) const {
  return scramble(scramble(scramble(scramble(scenario_.seed + 1) + purpose) + a) + b);
}

size_t Trial::count(int from, int to) const {
  if (!listed_) return scenario_.count;
  if (!shape_.in.per_rank) to = 0;
  if (!shape_.out.per_rank) from = 0;
  // In place, a received block replaces the one sent, so both directions need the same count.
  if (scenario_.in_place && from > to && shape_.in.per_rank) std::swap(from, to);
  const uint64_t word = draw(kCounts, from, to);
  return word % 5 == 0 ? 0 : (word >> 8) % (scenario_.count + 1);
}

std::optional<int> Trial::source_of(int rank) const {
  const auto source = static_cast<int>(draw(kPairs, rank) % (size_ + 1));
  return source == size_ ? std::nullopt : std::optional(source);
}

Data Trial::period(int from, int to) const {
  const auto values = scenario_.exact     ? reference::exact_values
                      : scenario_.hostile ? reference::hostile_values
                                          : reference::random_values;
  return values(scenario_.dtype, std::min(kPeriod, scenario_.count),
                draw(kValues, from, shape_.in.per_rank ? to : 0));
}

Data Trial::expected(int from) const {
  if (shape_.reduces) {
    std::vector<Data> inputs;
    inputs.reserve(size_);
    for (int rank = 0; rank < size_; ++rank) inputs.push_back(period(rank, rank_));
    return reference::reduce(scenario_.dtype, scenario_.op, inputs);
  }
  if (shape_.out.per_rank) return period(from, rank_);
  const std::optional<int> source = shape_.in.root_only ? root_ : source_of(rank_);
  return source ? period(*source, rank_) : Data(kPeriod);
}

Buffer Trial::allocate(size_t count) {
  const size_t bytes = count * size_of(scenario_.dtype);
  const size_t offset = kGuard + (draw(kOffsets, rank_, static_cast<int>(regions_.size())) % 64);
  const size_t total = offset + bytes + kGuard;
  Region& region = regions_.emplace_back();
  if (symmetric != nullptr && symmetric->enabled) {
    region.actual = bytes_of(symmetric->arena.slice(arena_used_, total));
    arena_used_ += total;
  } else {
    region.storage.resize(total);
    region.actual = region.storage;
  }
  std::memset(region.actual.data(), kJunk, total);
  return {count == 0 ? nullptr : &region.actual[offset], count, scenario_.dtype};
}

std::vector<Buffer> Trial::allocate_blocks(bool per_rank, bool outputs) {
  if (!per_rank) return {allocate(count(rank_, rank_))};
  const Buffer all = listed_ ? Buffer() : allocate(scenario_.count * size_);
  std::vector<Buffer> blocks;
  blocks.reserve(size_);
  for (int peer = 0; peer < size_; ++peer) {
    blocks.push_back(listed_ ? allocate(outputs ? count(peer, rank_) : count(rank_, peer))
                             : all.slice(peer * scenario_.count, scenario_.count));
  }
  return blocks;
}

Buffer Trial::whole(const std::vector<Buffer>& blocks) {
  if (blocks.empty()) return {};
  return {blocks[0].data(), blocks[0].count() * blocks.size(), blocks[0].dtype()};
}

std::vector<Bytes> Trial::memory() const {
  std::vector<Bytes> all;
  all.reserve(regions_.size());
  for (const Region& region : regions_) all.push_back(region.actual);
  return all;
}

Future Trial::start(Communicator& comm, Executor executor,
                    const std::function<Buffer(Buffer)>& relocate) const {
  std::array<std::vector<Buffer>, 2> moved;
  if (relocate) {
    std::ranges::transform(in_, std::back_inserter(moved[0]), relocate);
    std::ranges::transform(out_, std::back_inserter(moved[1]), relocate);
  }
  const std::vector<Buffer>& ins = relocate ? moved[0] : in_;
  const std::vector<Buffer>& outs = relocate ? moved[1] : out_;
  const Buffer in = whole(ins);
  const Buffer out = whole(outs);
  const Op op = scenario_.op;
  switch (scenario_.collective) {
    case Collective::all_reduce:
      return comm.all_reduce(in, out, op, executor);
    case Collective::reduce:
      return comm.reduce(in, out, root_, op, executor);
    case Collective::reduce_scatter:
      return listed_ ? comm.reduce_scatter(ins, out, op, executor)
                     : comm.reduce_scatter(in, out, op, executor);
    case Collective::all_gather:
      return listed_ ? comm.all_gather(in, outs, executor) : comm.all_gather(in, out, executor);
    case Collective::all_to_all:
      return listed_ ? comm.all_to_all(ins, outs, executor) : comm.all_to_all(in, out, executor);
    case Collective::broadcast:
      return comm.broadcast(in, out, root_, executor);
    case Collective::gather:
      return listed_ ? comm.gather(in, outs, root_, executor)
                     : comm.gather(in, out, root_, executor);
    case Collective::scatter:
      return listed_ ? comm.scatter(ins, out, root_, executor)
                     : comm.scatter(in, out, root_, executor);
    case Collective::permute:
      return comm.permute(in, out, source_of(rank_), targets_, executor);
    default:
      return comm.barrier(executor);
  }
}

void Trial::verify() const {
  if (scenario_.collective == Collective::barrier) return verify_untouched();
  for (int from = 0; from < std::ssize(out_); ++from) {
    const Bytes actual = bytes_of(out_[from]);
    Data wanted(actual.size());
    tile(expected(from), wanted);
    // Only a reduction may change the payload of a NaN.
    const DType as = shape_.reduces ? scenario_.dtype : DType::u8;
    ASSERT_EQ(reference::count_differences(as, actual, wanted), 0U)
        << scenario_ << ", block " << from;
  }
  for (const Region& region : regions_) {
    Data allowed = region.before;
    for (const Buffer& block : out_) {
      const auto at = reinterpret_cast<uintptr_t>(block.data()) -
                      reinterpret_cast<uintptr_t>(region.actual.data());
      if (at < allowed.size()) std::ranges::copy(bytes_of(block), &allowed[at]);
    }
    ASSERT_EQ(reference::count_differences(DType::u8, allowed, region.actual), 0U)
        << scenario_ << " wrote outside its output";
  }
}

void Trial::verify_untouched() const {
  for (const Region& region : regions_)
    ASSERT_EQ(reference::count_differences(DType::u8, region.actual, region.before), 0U)
        << scenario_;
}

void check(Communicator& comm, const Scenario& scenario, Executor executor) {
  const Trial trial(scenario, comm.rank(), comm.size());
  trial.start(comm, executor).wait();
  trial.verify();
}

}  // namespace unisono::test
