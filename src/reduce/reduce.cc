// Reduces any number of sources as a pairwise tree, built from passes of four inputs or 16. The
// tree splits n sources at the largest power of two below n. Reducing aligned groups of four, and
// then their results, gives that same tree.
#include "reduce/reduce.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "os/cpu.hpp"
#include "reduce/custom.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/pass.hpp"
#include "reduce/subtree.hpp"

namespace unisono::internal {
namespace {

// Partial results live in tiles small enough that a deep tree stays in the first-level cache.
constexpr size_t kTileBytes = 2048;

struct alignas(64) Tile {
  std::array<std::byte, kTileBytes> bytes;
};

size_t most_inputs(DType dtype, Op op) {
  const bool sums_floats = dtype > DType::u64 && (op == Op::sum || op == Op::avg);
  return sums_floats ? Pass::kMaxSummands : Pass::kMaxInputs;
}

class Tree {
 public:
  Tree(DType dtype, Op op) : dtype_(dtype), accumulator_(accumulator_of(dtype)), op_(op) {}

  size_t tile_count() const { return kTileBytes / size_of(accumulator_); }

  // Reduces at most one tile of each source, from byte `offset`, and writes to `pass.out` in the
  // dtype `result`.
  void run(std::span<const std::byte* const> sources, size_t offset, DType result,
           Pass pass) const {
    std::array<const std::byte*, Pass::kMaxSummands> inputs;
    if (sources.size() <= most_inputs(dtype_, op_)) {
      for (size_t i = 0; i < sources.size(); ++i) inputs[i] = sources[i] + offset;
      pass.in = std::span(inputs).first(sources.size());
      find_kernel(dtype_, result, op_)(pass);
      return;
    }
    size_t group = Pass::kMaxInputs;
    while (group * Pass::kMaxInputs < sources.size()) group *= Pass::kMaxInputs;

    std::array<Tile, Pass::kMaxInputs> partials;
    size_t used = 0;
    for (size_t first = 0; first < sources.size(); first += group, ++used) {
      const Destination partial{partials[used].bytes.data()};
      run(sources.subspan(first, std::min(group, sources.size() - first)), offset, accumulator_,
          {.in = {}, .out = {&partial, 1}, .count = pass.count});
      inputs[used] = partial.data;
    }
    pass.in = std::span(inputs).first(used);
    find_kernel(accumulator_, result, op_)(pass);
  }

 private:
  DType dtype_;
  DType accumulator_;
  Op op_;
};

[[gnu::noinline]] void reduce_by_tiles(DType dtype, Op op,
                                       std::span<const std::byte* const> sources,
                                       std::span<const Destination> destinations, size_t count,
                                       size_t offset, size_t divisor) {
  const Tree tree(dtype, op);
  const size_t element = size_of(dtype);
  // The last pass writes two destinations. If there are more, the second is a tile to copy from.
  const bool uses_tile = destinations.size() > Pass::kMaxOutputs;
  const bool is_one_pass = !uses_tile && sources.size() <= most_inputs(dtype, op);
  // A short first step makes the later ones start on a cache line, as streaming stores need.
  const size_t to_line = -reinterpret_cast<uintptr_t>(destinations[0].data + offset) % kCacheLine;
  size_t step = is_one_pass ? count : to_line >= element ? to_line / element : tree.tile_count();
  Tile tile;
  for (size_t done = 0; done < count; done += std::exchange(step, tree.tile_count())) {
    const size_t now = std::min(step, count - done);
    const size_t at = offset + (done * element);
    std::array<Destination, Pass::kMaxOutputs> out{destinations.front(), destinations.back()};
    for (Destination& to : out) to.data += at;
    if (uses_tile) out[1] = {tile.bytes.data()};
    tree.run(sources, at, dtype,
             {{}, std::span(out).first(std::min(destinations.size(), out.size())), now, divisor});
    if (!uses_tile) continue;
    for (const Destination& to : destinations.subspan(1))
      vector_copy(tile.bytes.data(), to.data + at, now * element, to.caching);
  }
}

// Whether the parts can be reduced like the leaves of an ordinary tree: all have the same dtype and
// cover the same number of ranks, except that the last may cover fewer.
bool is_level(const Reducer& reducer, std::span<const Subtree> parts) {
  const auto like_first = [&](Subtree part) { return part.count == parts[0].count; };
  return std::all_of(parts.begin(), parts.end() - 1, like_first) &&
         parts.back().count <= parts[0].count &&
         reducer.type_of(parts.back()) == reducer.type_of(parts[0]);
}

// Reduces `parts` to their common node. `pass` may cover more than one tile only if is_level()
// holds and there are at most Pass::kMaxInputs parts.
void fold_tile(const Reducer& reducer, std::span<const Subtree> parts,
               std::span<const std::byte* const> data, size_t first, DType result,
               const Pass& pass) {
  if (is_level(reducer, parts)) {
    const DType in = reducer.type_of(parts[0]);
    return Tree(in, reducer.op).run(data, first * size_of(in), result, pass);
  }
  const size_t left = parts_on_left(parts);

  const DType accumulator = accumulator_of(reducer.dtype);
  std::array<Tile, 2> halves;
  const std::array<Destination, 2> to{{{halves[0].bytes.data()}, {halves[1].bytes.data()}}};
  fold_tile(reducer, parts.first(left), data.first(left), first, accumulator,
            {{}, {to.data(), 1}, pass.count});
  fold_tile(reducer, parts.subspan(left), data.subspan(left), first, accumulator,
            {{}, {&to[1], 1}, pass.count});
  const std::array<const std::byte*, 2> inputs{to[0].data, to[1].data};
  find_kernel(accumulator, result, reducer.op)({inputs, pass.out, pass.count, pass.divisor});
}

}  // namespace

void Reducer::fold(std::span<const Subtree> parts, std::span<const std::byte* const> data,
                   size_t first, size_t count, std::byte* out) const {
  if (custom != nullptr) {
    const Destination to{out};
    return reduce_custom(*custom, parts, data, first * custom->element_bytes, {&to, 1},
                         count * custom->element_bytes);
  }
  const DefaultFloatMode mode;
  const Subtree node{parts[0].first, parts.back().first + parts.back().count - parts[0].first};
  const DType result = type_of(node);
  const size_t divisor = op == Op::avg && node.count == ranks ? ranks : 1;
  const bool one_pass = parts.size() <= Pass::kMaxInputs && is_level(*this, parts);
  const size_t step = one_pass ? count : Tree(dtype, op).tile_count();
  for (size_t done = 0; done < count; done += step) {
    const Destination to{out + (done * size_of(result))};
    fold_tile(*this, parts, data, first + done, result,
              {{}, {&to, 1}, std::min(step, count - done), divisor});
  }
}

void reduce(DType dtype, Op op, std::span<const std::byte* const> sources,
            std::span<const Destination> destinations, size_t count, size_t offset) {
  if (count == 0) return;
  const DefaultFloatMode mode;
  const size_t divisor = op == Op::avg ? sources.size() : 1;
  if (sources.size() <= most_inputs(dtype, op) && destinations.size() <= Pass::kMaxOutputs &&
      offset == 0) {
    find_kernel(dtype, dtype, op)({sources, destinations, count, divisor});
  } else {
    reduce_by_tiles(dtype, op, sources, destinations, count, offset, divisor);
  }
  if (std::ranges::count(destinations, Caching::streamed, &Destination::caching) != 0)
    flush_streams();
}

}  // namespace unisono::internal
