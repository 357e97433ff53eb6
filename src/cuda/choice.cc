// The size thresholds here come from XLA, vLLM and MSCCL++. None has been measured for our kernels.
#include "cuda/choice.hpp"

#include "cuda/kernel_call.hpp"
#include "cuda/support.hpp"

namespace unisono::internal {
namespace {

using cuda::kernels::kPackBytes;
using cuda::kernels::kPacketsPerSlot;

// The packet kernel sends twice the bytes, but needs no fence. That pays until a rank sends about
// this much.
constexpr size_t kMostPacketBytes = 256 << 10;

// Up to this size, two trips with twice the bytes beat the three to six of the other kernels.
constexpr size_t kMostTwoShotPacketBytes = 1 << 20;
static_assert(size_t{kPacketsPerSlot} * kPackBytes * cuda::max_blocks * cuda::max_ranks >=
              kMostTwoShotPacketBytes);

// Above this size, NCCL's pipelining over many blocks makes up for its start-up cost.
constexpr size_t kMostStagedBytes = 4 << 20;

// With all blocks in use, this lets two-shot take kMostStagedBytes as one chunk, and so synchronise
// only twice.
constexpr unsigned kStageBytes = 192 << 10;
static_assert(size_t{kStageBytes} * cuda::max_blocks >= kMostStagedBytes);

bool is_reduced_whole(const Call& call) { return call.shape().reduces && !call.shape().uneven(); }

}  // namespace

KernelChoice choice_for(int ranks, GpuTopology topology, const cuda::PlanOptions& plan,
                        size_t vendor_above, Algorithm preferred) {
  return {ranks,
          topology.nvlink,
          std::min(plan.max_blocks, topology.multiprocessors),
          plan.stage_bytes != 0 ? plan.stage_bytes : kStageBytes,
          wants_multicast(plan),
          vendor_above,
          plan.strategy ? algorithm_of(*plan.strategy) : preferred};
}

bool KernelChoice::has_kernel(int ranks, const Call& call) {
  if (call.collective == Collective::all_gather) return true;
  return call.shape().reduces &&
         cuda::is_supported(ranks, lane_type_of(call), call.op, cuda::Strategy::one_shot);
}

Algorithm KernelChoice::choose(const Call& call, bool symmetric) const {
  struct Row {
    Algorithm algorithm;
    bool can;
    bool suits;
  };
  const size_t bytes = call.block_bytes();
  const size_t one_round = size_t{stage_bytes} / ranks * blocks;
  const size_t most_in_one_shot = std::min<size_t>((ranks <= 4 ? 512 : 256) << 10, one_round);
  const size_t in_packets = size_t{blocks} * kPacketsPerSlot * kPackBytes;
  const std::array table{
      Row{Algorithm::inlined, bytes <= in_packets, bytes * (ranks - 1) <= kMostPacketBytes},
      Row{Algorithm::inlined_two_shot, is_reduced_whole(call) && bytes <= in_packets * ranks,
          ranks > 2 && bytes <= kMostTwoShotPacketBytes},
      Row{Algorithm::direct, symmetric, true},
      // With two ranks, two-shot sends as much as one-shot.
      Row{Algorithm::one_shot, true,
          !is_reduced_whole(call) || ranks == 2 || bytes <= most_in_one_shot},
      Row{Algorithm::multimem,
          multimem && is_reduced_whole(call) &&
              cuda::is_supported(ranks, lane_type_of(call), call.op, cuda::Strategy::multimem),
          true},
      Row{Algorithm::two_shot, is_reduced_whole(call), true},
  };
  const auto* row = std::ranges::find(table, preferred, &Row::algorithm);
  if (row != table.end() && row->can) return preferred;
  return std::ranges::find_if(table, [](Row each) { return each.can && each.suits; })->algorithm;
}

// Over PCIe, all pairs of GPUs share the same few links, which favours NCCL's rings.
bool KernelChoice::beats_nccl(const Call& call, bool symmetric) const {
  if (preferred == Algorithm::vendor) return false;
  const Algorithm algorithm = choose(call, symmetric);
  if (algorithm == preferred) return true;
  if (!nvlink && ranks > 2) return false;
  const size_t bytes = call.block_bytes() * (is_reduced_whole(call) ? 1 : ranks);
  // NCCL would give such a call other bits, which also depend on its size.
  const bool has_order = call.shape().reduces && call.dtype > DType::u64;
  return algorithm == Algorithm::direct || algorithm == Algorithm::multimem ||
         bytes <= (nvlink && has_order ? vendor_above : kMostStagedBytes);
}

cuda::LaunchDimensions KernelChoice::dimensions(const Call& call, Algorithm algorithm) const {
  const bool slices =
      is_reduced_whole(call) && algorithm != Algorithm::inlined && algorithm != Algorithm::one_shot;
  constexpr unsigned kPacketThreads = 256;
  const bool has_packets =
      algorithm == Algorithm::inlined || algorithm == Algorithm::inlined_two_shot;
  cuda::LaunchDimensions result = spread(call.count, call.dtype, slices ? ranks : 1,
                                         has_packets ? kPacketThreads : cuda::max_threads);
  result.blocks = std::min(result.blocks, blocks);
  return result;
}

}  // namespace unisono::internal
