// Starts the ranks of a GPU group for a test, and checks scenarios in device memory.
#include "backends.hpp"

#include <numeric>

#include "core/errors.hpp"
#include "cuda/gpu_stream.hpp"

namespace unisono::test {

void PrintTo(const GpuGroup& group, std::ostream* out) {
  *out << group.backend << '_' << name_of(group.placement) << '_' << group.ranks;
}

void GpuRank::check(const Scenario& scenario) const {
  const Trial trial(scenario, comm.rank(), comm.size());
  const std::vector<internal::Bytes> memory = trial.memory();
  std::vector<size_t> offsets{0};
  reference::Data all;
  for (const internal::Bytes region : memory) {
    all.insert(all.end(), region.begin(), region.end());
    all.resize((all.size() + 255) / 256 * 256);
    offsets.push_back(all.size());
  }
  ASSERT_LE(all.size(), Gpu::kArenaBytes);
  gpu.upload(all, 0);
  const auto relocate = [&](Buffer buffer) {
    for (size_t i = 0; i < memory.size(); ++i) {
      const size_t at = reinterpret_cast<uintptr_t>(buffer.data()) -
                        reinterpret_cast<uintptr_t>(memory[i].data());
      if (at < memory[i].size()) return gpu.at(offsets[i] + at, buffer.count(), buffer.dtype());
    }
    return buffer;
  };
  trial.start(comm, executor(), relocate).wait();
  all = gpu.download(0, all.size());
  for (size_t i = 0; i < memory.size(); ++i)
    std::copy_n(&all[offsets[i]], memory[i].size(), memory[i].data());
  trial.verify();
}

// Asks in a child process, because a process that has started the driver cannot fork.
std::string reason_to_skip(const GpuGroup& group) {
  if (is_simulated()) return "";
  const Shared<std::array<char, 512>> why;
  Child([&] {
    const auto cause = internal::caught([&] {
      Collectives(group.backend == "cuda" ? "nccl" : group.backend).info();
      if (internal::count_gpus() < group.ranks &&
          (group.backend == "nvshmem" || group.placement != Placement::processes))
        internal::reject("it needs a GPU for each rank");
    });
    if (cause) std::string_view(cause->what()).copy(why->data(), why->size() - 1);
  }).join();
  return why->data();
}

void run_on_gpus(const GpuGroup& group, const std::function<void(const GpuRank&)>& body) {
  const int each = group.placement == Placement::threads ? group.ranks
                   : group.placement == Placement::mixed ? 2
                                                         : 1;
  std::vector<DeviceId> devices(group.ranks);
  std::iota(devices.begin(), devices.end(), 0);
  const CliqueId id = CliqueId::create();
  Options options = group.options;
  // Few blocks keep the simulator fast, and leave room for ranks that share a GPU.
  if (options.max_channels == 0) options.max_channels = 2;

  std::vector<Child> children;
  for (int first = 0; first < group.ranks; first += each) {
    children.emplace_back([&] {
      setenv("SIMULATOR_DEFECT", group.defect, 1);
      // This makes the real NCCL find no network interface either.
      if (group.defect == std::string_view("nccl_no_id")) setenv("NCCL_SOCKET_IFNAME", "=none", 1);
      // NCCL lets processes share a GPU if it takes them for different hosts.
      if (internal::count_gpus() < group.ranks)
        setenv("NCCL_HOSTID", std::to_string(first).c_str(), 1);
      std::vector<DeviceRank> local;
      for (int rank = first; rank < std::min(first + each, group.ranks); ++rank)
        local.push_back({ordinal_for(group.devices != 0 ? rank % group.devices : rank), rank});

      std::vector<Communicator> comms =
          Collectives(group.backend).create_communicators(CliqueKey(devices), id, local, options);
      const StartingLine ready;
      run_ranks(Placement::threads, static_cast<int>(local.size()), [&](int index) {
        const Gpu gpu(local[index].rank, group.ranks, local[index].device);
        ready.await(static_cast<int>(local.size()));
        const auto error = internal::caught([&] { body({gpu, comms[index]}); });
        if (error && comms[index]) comms[index].abort();
        if (error) throw Error(*error);
      });
    });
  }
}

}  // namespace unisono::test
