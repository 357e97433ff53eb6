// One plain description of a collective. The API builds it, a Checker completes it, and a backend
// runs it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <unisono/buffer.hpp>
#include <unisono/error.hpp>
#include <unisono/transfer.hpp>

#include "core/custom_op.hpp"
#include "core/deadline.hpp"

namespace unisono::internal {

enum class Collective : uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  broadcast,
  gather,
  scatter,
  permute,
  barrier,
  split,
  allocate,
  grow,
  set_up,
  refused,
};

// The properties that tell the collectives apart. Checks and algorithms branch on these rather than
// on the Collective enumerator.
struct Shape {
  struct Side {
    bool per_rank = false;   // a block for each rank, not one for all
    bool root_only = false;  // ignored on the other ranks
  };

  std::string_view name;
  bool reduces = false;
  Side in = {};
  Side out = {};

  constexpr bool rooted() const { return in.root_only || out.root_only; }

  // Whether the blocks of different ranks may differ in count, as in MPI's "v" collectives.
  constexpr bool uneven() const { return in.per_rank || out.per_rank; }
};

inline constexpr std::array kShapes = {
    Shape{.name = "all_reduce", .reduces = true},
    Shape{.name = "reduce", .reduces = true, .out = {.root_only = true}},
    Shape{.name = "reduce_scatter", .reduces = true, .in = {.per_rank = true}},
    Shape{.name = "all_gather", .out = {.per_rank = true}},
    Shape{.name = "all_to_all", .in = {.per_rank = true}, .out = {.per_rank = true}},
    Shape{.name = "broadcast", .in = {.root_only = true}},
    Shape{.name = "gather", .out = {.per_rank = true, .root_only = true}},
    Shape{.name = "scatter", .in = {.per_rank = true, .root_only = true}},
    Shape{.name = "permute"},
    Shape{.name = "barrier"},
    Shape{.name = "split", .out = {.per_rank = true}},
    Shape{.name = "allocate", .out = {.per_rank = true}},
    Shape{.name = "grow", .out = {.per_rank = true}},
    Shape{.name = "set-up", .out = {.per_rank = true}},
    Shape{.name = "collective"},
};

constexpr const Shape& shape_of(Collective collective) {
  return kShapes[static_cast<size_t>(collective)];
}

// Whether the library issues this collective itself, as one step of a larger operation (see Steps).
// Such a step must not fail on one rank alone, or the ranks would be out of step.
constexpr bool is_step(Collective collective) {
  return collective >= Collective::split && collective <= Collective::set_up;
}

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline Bytes bytes_of(Buffer buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.bytes()};
}

// How many elements fill `bytes`.
inline size_t count_of(size_t bytes, DType dtype) {
  return bytes >> std::countr_zero(size_of(dtype));
}

// The part of `block` in [offset, offset + length), which may be empty.
template <class Byte>
std::span<Byte> window(std::span<Byte> block, size_t offset, size_t length) {
  if (offset >= block.size()) return {};
  return block.subspan(offset, std::min(length, block.size() - offset));
}

// The input or the output of a call: one buffer, or a list with one for each rank.
template <class B, class Byte>
struct Operand {
  // Field by field: a wider load of what the caller has only just stored would stall.
  explicit Operand(const B& buffer = {}) : whole(buffer.data(), buffer.count(), buffer.dtype()) {}

  B whole;
  std::optional<std::span<const B>> list;

  // Set by the Checker. The stride is 0 if a single block serves every rank.
  size_t block_bytes = 0;
  size_t stride = 0;

  size_t bytes() const {
    size_t total = list ? 0 : whole.bytes();
    for (const B& buffer : list.value_or(std::span<const B>())) total += buffer.bytes();
    return total;
  }

  // The block that is sent to, or received from, `rank`.
  std::span<Byte> block(int rank) const {
    if (list) return {static_cast<Byte*>((*list)[rank].data()), (*list)[rank].bytes()};
    return {static_cast<Byte*>(whole.data()) + (rank * stride), block_bytes};
  }
};

using Input = Operand<ConstBuffer, const std::byte>;
using Output = Operand<Buffer, std::byte>;

struct Call {
  // A constructor rather than aggregate initialisation, for which GCC would first zero the whole
  // struct with an instruction that takes 10 ns.
  explicit Call(Collective kind, const ConstBuffer& input = {}, const Buffer& output = {},
                Op reduction = Op::sum, int root_rank = 0)
      : collective(kind), in(input), out(output), op(reduction), root(root_rank) {}

  Collective collective;
  Input in;
  Output out;
  Op op;
  int root;
  // What `op` stands for, if it is a user's. `op` itself then differs between processes.
  const CustomOp* custom = nullptr;
  // The rank that a permute receives from. For a broadcast or scatter, the Checker sets it to the
  // root.
  std::optional<int> source;
  std::span<const int> targets;
  Millis timeout = {};
  std::string_view label;
  std::span<const int64_t> dimensions;

  // The Checker sets these five fields, and also empties an operand that this rank ignores.
  DType dtype = DType::u8;
  size_t count = 0;              // elements in this rank's longest block
  uint64_t checksum = 0;         // sums to 0 over the ranks if they agree on names and block sizes
  uint32_t dimensions_hash = 0;  // 0 if the array goes with any
  bool overwrites_sent = false;  // an output is an input that another rank needs

  // The error in this rank's arguments, if they are invalid. The rank still takes part in such a
  // "refused" call, so that the other ranks get the error instead of waiting.
  const Error* refusal = nullptr;

  const Shape& shape() const { return shape_of(collective); }
  size_t block_bytes() const { return count * size_of(dtype); }
  // The unit that a reduction cannot cut, and the longest run of them within `bytes`. Every length
  // that the algorithms use is a multiple of all built-in types.
  size_t element_bytes() const {
    return custom != nullptr ? custom->element_bytes : size_of(dtype);
  }
  size_t whole_elements(size_t bytes) const {
    return custom != nullptr ? bytes - (bytes % custom->element_bytes) : bytes;
  }
  // The call's size in statistics and traces.
  size_t bytes() const { return std::max(in.bytes(), out.bytes()); }

  // The data that this rank sends to `rank`. Empty if there is none.
  ConstBytes outgoing(int rank) const {
    const bool wanted = collective == Collective::permute
                            ? std::ranges::find(targets, rank) != targets.end()
                            : !shape().out.root_only || rank == root;
    return wanted ? in.block(rank) : ConstBytes();
  }

  size_t expected_bytes(int rank) const {
    return shape().in.root_only && rank != root ? 0 : out.block(rank).size();
  }

  // For a collective that does not reduce: where the data from `rank` goes. Empty if this rank
  // receives nothing from `rank`.
  Bytes destination(int rank) const {
    return shape().out.per_rank || source == rank ? out.block(rank) : Bytes();
  }
};

// Builds an all-gather of raw bytes for the library's own use. The call needs no Checker.
inline Call make_all_gather(Collective collective, ConstBytes own, Bytes all, Millis timeout) {
  Call call(collective, {own.data(), own.size()}, {all.data(), all.size()});
  call.count = call.in.block_bytes = call.out.block_bytes = call.out.stride = own.size();
  call.timeout = timeout;
  return call;
}

// Builds an in-place broadcast of raw bytes for the library's own use. The call needs no Checker.
inline Call make_broadcast(Bytes data, int root, int rank, Millis timeout) {
  const Buffer buffer(data.data(), data.size());
  Call call(Collective::broadcast, rank == root ? buffer : Buffer(), buffer, Op::sum, root);
  call.count = call.out.block_bytes = data.size();
  call.in.block_bytes = call.in.whole.bytes();
  call.source = root;
  call.timeout = timeout;
  return call;
}

// Equal on all ranks that pass the same label, and 0 for no label.
uint64_t hash_label(std::string_view label);

// Of the dimensions longer than 1. It is 0 unless there are several, and the array has elements.
inline constexpr int kDimensionsHashBits = 22;
uint32_t hash_dimensions(std::span<const int64_t> dimensions);

// The name of a call in messages, such as "all_reduce #41".
std::string name_call(Collective collective, uint64_t number);

inline std::string_view name_batch(std::span<const Transfer> transfers) {
  return transfers.size() != 1 ? "group" : transfers[0].is_send() ? "send" : "recv";
}

// These two functions decode a rank's last call, which is its number * 256 + its Collective.
inline uint64_t number_of_call(uint64_t last_call) { return last_call >> 8; }
inline std::string name_last_call(uint64_t last_call) {
  return name_call(static_cast<Collective>(last_call & 0xff), number_of_call(last_call));
}

}  // namespace unisono::internal
