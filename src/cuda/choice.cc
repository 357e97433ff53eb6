// The size thresholds here come from XLA, vLLM and MSCCL++. None has been measured for our kernels.
#include "cuda/choice.hpp"

#include "cuda/kernels/arguments.hpp"
#include "cuda/support.hpp"

namespace unisono::internal {
namespace {

using cuda::kernels::kPackBytes;
using cuda::kernels::kPacketsPerSlot;

// The packet kernel sends twice the bytes, but needs no fence. That pays until a rank sends about
// this much.
constexpr size_t kMostPacketBytes = 256 << 10;

// Above this size, NCCL's pipelining over many blocks makes up for its start-up cost.
constexpr size_t kMostStagedBytes = 4 << 20;

// With all blocks in use, this lets two-shot take kMostStagedBytes as one chunk, and so synchronise
// only twice.
constexpr unsigned kStageBytes = 192 << 10;
static_assert(size_t{kStageBytes} * cuda::max_blocks >= kMostStagedBytes);

bool is_all_reduce(const Call& call) { return call.collective == Collective::all_reduce; }

}  // namespace

KernelChoice choice_for(int ranks, GpuTopology topology, const cuda::PlanOptions& plan,
                        Algorithm preferred) {
  return {ranks,
          topology.nvlink,
          std::min(plan.max_blocks, topology.multiprocessors),
          plan.stage_bytes != 0 ? plan.stage_bytes : kStageBytes,
          wants_multicast(plan),
          plan.strategy ? algorithm_of(*plan.strategy) : preferred};
}

bool KernelChoice::has_kernel(int ranks, const Call& call) {
  if (call.collective == Collective::all_gather) return true;
  return (is_all_reduce(call) || call.collective == Collective::reduce_scatter) &&
         cuda::is_supported(ranks, call.dtype, call.op, cuda::Strategy::one_shot);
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
  const std::array table{
      Row{Algorithm::inlined, bytes <= size_t{blocks} * kPacketsPerSlot * kPackBytes,
          bytes * (ranks - 1) <= kMostPacketBytes},
      Row{Algorithm::direct, symmetric, true},
      // With two ranks, two-shot sends as much as one-shot.
      Row{Algorithm::one_shot, true,
          !is_all_reduce(call) || ranks == 2 || bytes <= most_in_one_shot},
      Row{Algorithm::multimem,
          multimem && is_all_reduce(call) &&
              cuda::is_supported(ranks, call.dtype, call.op, cuda::Strategy::multimem),
          true},
      Row{Algorithm::two_shot, is_all_reduce(call), true},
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
  return algorithm == Algorithm::direct || algorithm == Algorithm::multimem ||
         call.block_bytes() * (is_all_reduce(call) ? 1 : ranks) <= kMostStagedBytes;
}

cuda::LaunchDimensions KernelChoice::dimensions(const Call& call, Algorithm algorithm) const {
  const bool slices =
      is_all_reduce(call) && algorithm != Algorithm::inlined && algorithm != Algorithm::one_shot;
  cuda::LaunchDimensions result =
      spread(call.count, call.dtype, slices ? ranks : 1,
             algorithm == Algorithm::inlined ? kPacketsPerSlot : cuda::max_threads);
  result.blocks = std::min(result.blocks, blocks);
  return result;
}

}  // namespace unisono::internal
