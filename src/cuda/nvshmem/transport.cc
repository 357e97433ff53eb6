// The NVSHMEM transport: collectives on a team. NVSHMEM needs buffers at the same symmetric address
// on all ranks, and the library cannot check that of a caller's buffers. So each chunk is copied to
// the team's input stage, goes through one of NVSHMEM's collectives, and is copied from the team's
// output stage.
#include "cuda/backend/device_transport.hpp"
#include "cuda/backend/reduction.hpp"
#include "cuda/nvshmem/runtime.hpp"

namespace unisono::internal {
namespace nvshmem {
namespace {

class NvshmemTransport final : public DeviceTransport {
 public:
  explicit NvshmemTransport(const GpuRankInfo& info)
      : info_(info), pes_(runtime_.join(info)), stages_(runtime_.claim_stages(info.steps())) {
    if (!runtime_.shares_gpus()) form_team();
  }

  // After a failure a kernel may use the team and its stages for ever, so both are leaked.
  ~NvshmemTransport() override {
    caught([&] {
      if (info_.control.health().failure()) return runtime_.leak(std::move(stages_));
      if (team_ != kNoTeam) runtime_.retire(team_);
    });
  }

  Algorithm run(const Call& call, CUstream stream) override {
    require_own_gpus();
    const size_t longest = longest_block(call);
    // Reject an unsupported reduction before enqueuing anything: NVSHMEM's kernels cannot be ended.
    if (call.shape().reduces && longest != 0) reducers_of(call);
    const auto held = runtime_.lock(call.timeout);
    if (call.collective == Collective::barrier)
      UNISONO_NVSHMEM(nvshmemx_barrier_on_stream, team_, stream);
    const size_t chunk =
        kStageBytes / (scatters(call) || call.shape().out.per_rank ? pes_.size() : 1) / 16 * 16;
    for (size_t offset = 0; offset < longest; offset += chunk)
      run_chunk(call, offset, std::min(chunk, longest - offset), stream);
    return Algorithm::vendor;
  }

  void run(std::span<const Transfer> /*transfers*/, CUstream /*stream*/) override {
    throw Error(Code::unsupported, "NVSHMEM has no sends and receives. Use put_signal or permute");
  }

  std::unique_ptr<DeviceTransport> split(int /*color*/, const GpuRankInfo* part) override {
    require_own_gpus();
    std::unique_ptr<DeviceTransport> transport;
    info_.steps().together([&] {
      if (part != nullptr) transport = std::make_unique<NvshmemTransport>(*part);
    });
    return transport;
  }

  std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) override {
    return allocate_array(steps, info_.device, pes_, bytes);
  }

  std::unique_ptr<OneSided> open_window(Watchdog& watchdog) override {
    return nvshmem::open_window(info_, pes_, watchdog);
  }

  // NVSHMEM reports no errors, and has no way to end a kernel.
  void report_faults() override {}
  void abort() override {}
  std::string describe() const override { return "nvshmem"; }

 private:
  // Returns each rank's index in the NVSHMEM team, which lists the PEs in falling order. NVSHMEM
  // 3.4 mistakes a team whose PEs rise evenly for a strided team, leaves the start of the stride
  // unset, and then signals the wrong PEs.
  std::vector<int> team_indices() const {
    std::vector<int> falling = pes_;
    std::ranges::sort(falling, std::greater());
    std::vector<int> indices;
    indices.reserve(pes_.size());
    for (const int pe : pes_)
      indices.push_back(static_cast<int>(std::ranges::lower_bound(falling, pe, std::greater()) -
                                         falling.begin()));
    return indices;
  }

  void form_team() {
    const Steps steps = info_.steps();
    const uint64_t id = steps.gather([&] {
      const auto held = runtime_.lock(steps.timeout());
      const ScopedCudaContext in_context(info_.device);
      uint64_t made = 0;
      if (steps.rank() == 0) UNISONO_NVSHMEM(nvshmemx_team_get_uniqueid, &made);
      return made;
    })[0];
    const auto team = std::make_shared<Team>(kNoTeam);
    runtime_.together(
        steps, "forming an NVSHMEM team",
        [team, id, rank = team_index_[steps.rank()], size = steps.size()] {
          Runtime::get().destroy_retired_teams();
          TeamConfig config{.id = id};
          UNISONO_NVSHMEM(nvshmemx_team_init, team.get(), &config, kTeamHasUniqueId, size, rank);
          if (*team == kNoTeam)
            throw Error(Code::out_of_memory, "NVSHMEM has no more teams. Raise NVSHMEM_MAX_TEAMS");
        });
    team_ = *team;
  }

  const Reducers& reducers_of(const Call& call) const {
    const Reduction reduction = Reduction::of(call);
    const auto found = library().reducers.find({reduction.dtype, reduction.op});
    require_reduction("NVSHMEM", found != library().reducers.end(), call, info_.options);
    return found->second;
  }

  // Whether the input has a different block for each destination rank.
  static bool scatters(const Call& call) {
    return call.shape().in.per_rank || call.collective == Collective::permute;
  }

  // The longest block on any rank. Only an uneven all-to-all must ask the other ranks, which makes
  // this host wait for theirs.
  size_t longest_block(const Call& call) const {
    if (call.shape().rooted() && (call.in.list || call.out.list))
      throw Error(Code::unsupported, "on NVSHMEM, a gather or a scatter takes no list");
    if (!call.in.list || !call.out.list) return call.block_bytes();
    return std::ranges::max(
        Steps(info_.control, call.timeout).gather([&] { return call.block_bytes(); }));
  }

  void run_chunk(const Call& call, size_t offset, size_t bytes, CUstream stream) const {
    const Shape& shape = call.shape();
    const int size = info_.control.size();
    std::byte* in = stages_.get();
    std::byte* out = in + kStageBytes;
    for (int peer = 0; peer < (scatters(call) ? size : 1); ++peer) {
      copy_on(stream,
              window(scatters(call) ? call.outgoing(peer) : call.in.block(0), offset, bytes),
              scatters(call) ? in + (team_index_[peer] * bytes) : in);
    }
    // A collective may write to a peer's output stage at once, so all ranks must first be done with
    // the previous chunk.
    UNISONO_NVSHMEM(nvshmemx_team_sync_on_stream, team_, stream);

    if (shape.reduces) {
      const auto reduce =
          scatters(call) ? reducers_of(call).reduce_scatter : reducers_of(call).reduce;
      check(reduce(team_, out, in, count_of(bytes, Reduction::of(call).dtype), stream),
            "a reduction");
    } else if (scatters(call)) {
      UNISONO_NVSHMEM(nvshmemx_alltoallmem_on_stream, team_, out, in, bytes, stream);
    } else if (shape.out.per_rank) {
      UNISONO_NVSHMEM(nvshmemx_fcollectmem_on_stream, team_, out, in, bytes, stream);
    } else {
      UNISONO_NVSHMEM(nvshmemx_broadcastmem_on_stream, team_, out, in, bytes,
                      team_index_[call.root], stream);
    }

    const auto unstage = [&](Bytes block, const std::byte* from) {
      const Bytes part = window(block, offset, bytes);
      copy_on(stream, {from, part.size()}, part.data());
    };
    if (shape.reduces || call.collective == Collective::broadcast)
      return unstage(call.out.block(0), out);
    for (int peer = 0; peer < size; ++peer)
      unstage(call.destination(peer), out + (team_index_[peer] * bytes));
    if (call.collective == Collective::permute && !call.source)
      clear_on(stream, window(call.out.block(0), offset, bytes));
  }

  Runtime& runtime_ = Runtime::get();
  GpuRankInfo info_;
  std::vector<int> pes_;
  std::vector<int> team_index_ = team_indices();
  std::shared_ptr<std::byte> stages_;
  Team team_ = kNoTeam;
};

}  // namespace
}  // namespace nvshmem

std::unique_ptr<DeviceTransport> start_nvshmem_transport(const GpuRankInfo& info) {
  return std::make_unique<nvshmem::NvshmemTransport>(info);
}

}  // namespace unisono::internal
