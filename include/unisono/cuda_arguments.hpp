// The arguments of an all-reduce kernel, the library's or your own. Device code may include this
// header. docs/runtimes.md describes the protocol.
#pragma once

#include <cstdint>

#include <unisono/types.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array has no device methods
namespace unisono::cuda::inline abi3 {

inline constexpr int max_ranks = 8;
inline constexpr int max_blocks = 24;
inline constexpr int max_threads = 512;

/// What one rank writes to a peer's workspace when it reaches a round, which is one step of
/// synchronisation between the ranks.
struct Flag {
  std::uint64_t round;      ///< Stored last, with release order at system scope.
  std::uint64_t count;      ///< `count` and `signature` describe the call.
  std::uint64_t signature;  ///< Bytes, from the lowest: dtype, op, strategy, blocks.
  std::uint64_t unused;
};

/// The start of one rank's workspace, in device memory that its peers can write. Initially all
/// zeros. Two staging buffers (stages) for each block follow the struct.
struct alignas(256) Workspace {
  Flag flags[max_blocks][2][max_ranks];  ///< By block, by the round's parity, and by sender.
  std::uint64_t rounds[max_blocks];      ///< How many rounds each block has completed.
  std::uint32_t failed;                  ///< Once it is set, kernels end at once.
  std::uint32_t holder;  ///< With `ended_blocks`, how the library's kernels find an overlap.
  std::uint32_t ended_blocks;
};

enum class Fault : std::uint32_t { none, timeout, peer_lost, mismatch, overlap };

/// Why one block gave up.
struct Report {
  Fault fault;           ///< Stored last, with release order at system scope.
  std::uint32_t ranks;   ///< A bit for each rank that was absent or lost.
  Flag seen[max_ranks];  ///< For a mismatch: each rank's flag.
};

/// Carries faults between the host and the kernels, in host memory that is mapped into the device.
/// Initially all zeros.
struct Status {
  std::uint32_t abort;  ///< Set by the host: ends every wait.
  std::uint32_t gone;   ///< Set by the host: a bit for each rank that will never come.
  Report reports[max_blocks];
};

/// The one parameter of a kernel. Later versions only add fields at the end.
struct AllReduceArguments {
  std::uint32_t version = 1;
  std::uint32_t rank = 0;
  std::uint32_t ranks = 0;
  DType dtype = DType::f32;
  Op op = Op::sum;
  /// The size of each stage: a multiple of 128, the same on all ranks.
  std::uint32_t stage_bytes = 0;

  const void* in = nullptr;  ///< Of any alignment. Equal to `out`, or disjoint from it.
  void* out = nullptr;
  std::uint64_t count = 0;

  std::uint64_t timeout_ns = 0;  ///< The limit on each wait for the peers.
  Status* status = nullptr;
  Workspace* workspaces[max_ranks] = {};  ///< Every rank's, as this device addresses it.

  /// For multimem: two more stages for each block, bound to a multicast object. `bound_stages` is
  /// their address on this rank, and `multicast_stages` is their multicast address.
  void* bound_stages = nullptr;
  void* multicast_stages = nullptr;
};

}  // namespace unisono::cuda::inline abi3
// NOLINTEND(modernize-avoid-c-arrays)
