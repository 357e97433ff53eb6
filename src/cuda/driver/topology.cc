// Finds out how a group's GPUs are connected, and how many multiprocessors each rank gets.
#include <algorithm>
#include <cstring>

#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"
#include "cuda/gpu_stream.hpp"
#include "cuda/rank.hpp"
#include "os/library.hpp"

namespace unisono::internal {
namespace {

struct Gpu {
  bool is(const Gpu& other) const { return std::memcmp(&uuid, &other.uuid, sizeof(uuid)) == 0; }

  CUuuid uuid;  // each MIG slice has its own
  std::array<char, 32> bus;
  int multiprocessors;
  bool multicast;
};

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  UNISONO_CUDA(cuDeviceGetAttribute, &value, which, device);
  return value;
}

Gpu describe(CUdevice device) {
  Gpu gpu{};
  UNISONO_CUDA(cuDeviceGetUuid_v2, &gpu.uuid, device);
  UNISONO_CUDA(cuDeviceGetPCIBusId, gpu.bus.data(), gpu.bus.size(), device);
  gpu.multiprocessors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  // A driver before 12.1 does not know this attribute.
  caught([&] { gpu.multicast = attribute(device, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) != 0; });
  return gpu;
}

// The values of nvmlGpuP2PCapsIndex_t.
enum class Capability : int { write = 1, nvlink = 2 };

// Asks NVML whether a pair of GPUs has a capability, and returns nullopt if NVML cannot say. NVML
// comes with the driver, and also knows the GPUs that CUDA_VISIBLE_DEVICES hides. Its return codes
// and P2P statuses are both 0 for success.
std::optional<bool> ask_nvml(const Gpu& from, const Gpu& to, Capability capability) {
  int (*init)() = nullptr;
  int (*find)(const char* bus, void** device) = nullptr;
  int (*ask)(void* from, void* to, Capability, int* status) = nullptr;
  if (caught([&] {
        const Library nvml("NVML", "libnvidia-ml.so.1", "");
        nvml.find(init, "nvmlInit_v2");
        nvml.find(find, "nvmlDeviceGetHandleByPciBusId_v2");
        nvml.find(ask, "nvmlDeviceGetP2PStatus");
      })) {
    return std::nullopt;
  }
  std::array<void*, 2> devices{};
  int status = 0;
  if (init() != 0 || find(from.bus.data(), devices.data()) != 0 ||
      find(to.bus.data(), &devices[1]) != 0 ||
      ask(devices[0], devices[1], capability, &status) != 0)
    return std::nullopt;
  return status == 0;
}

// Asks CUDA if this process sees the peer's GPU, and otherwise NVML. If neither can say, assumes
// peer access, and leaves the decision to the trial all-reduce at set-up.
bool can_reach(CUdevice device, const Gpu& own, const Gpu& peer) {
  for (int ordinal = 0; ordinal < count_gpus(); ++ordinal) {
    CUdevice other = 0;
    UNISONO_CUDA(cuDeviceGet, &other, ordinal);
    if (!describe(other).is(peer)) continue;
    int possible = 0;
    UNISONO_CUDA(cuDeviceCanAccessPeer, &possible, device, other);
    return possible != 0;
  }
  return ask_nvml(own, peer, Capability::write).value_or(true);
}

void require_kernels_for(CUdevice device) {
  const int architecture = (attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10) +
                           attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (architecture < UNISONO_OLDEST_GPU) {
    throw Error(Code::unsupported,
                fmt::format("its GPU is sm_{}, and this build's kernels need sm_{} or later",
                            architecture, UNISONO_OLDEST_GPU));
  }
  if (attribute(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0)
    throw Error(Code::unsupported, "its GPU has no virtual memory management");
}

}  // namespace

GpuTopology survey_gpus(Backend& control, const Options& options, bool needs_multicast) {
  const Steps steps(control, options.timeout);
  // An empty step waits for a group that is still connecting, whose status is not yet known.
  steps.together([] {});
  if (control.health().status().spans_hosts)
    throw Error(Code::unsupported, "our kernels are for the GPUs of one host");
  CUdevice device = 0;
  const std::vector<Gpu> gpus = steps.gather([&] {
    require_kernels_for(device = Device::find(options.device));
    return describe(device);
  });

  const std::vector<GpuTopology> views = steps.gather([&] {
    const Gpu& own = gpus[steps.rank()];
    const auto sharers = std::ranges::count_if(gpus, [&](const Gpu& gpu) { return gpu.is(own); });
    if (needs_multicast && (!own.multicast || sharers > 1)) {
      throw Error(Code::unsupported, sharers > 1
                                         ? "multimem needs a GPU for each rank"
                                         : "its GPU has no multicast, which multimem needs");
    }
    GpuTopology view{true, static_cast<unsigned>(own.multiprocessors / sharers)};
    if (view.multiprocessors == 0)
      throw Error(Code::unsupported, "its GPU has fewer multiprocessors than ranks");
    for (int rank = 0; rank < steps.size(); ++rank) {
      if (gpus[rank].is(own)) continue;
      if (!can_reach(device, own, gpus[rank])) throw unreachable(rank, "there is no peer access");
      view.nvlink &= ask_nvml(own, gpus[rank], Capability::nvlink).value_or(false);
    }
    return view;
  });
  return {std::ranges::all_of(views, &GpuTopology::nvlink),
          std::ranges::min(views, {}, &GpuTopology::multiprocessors).multiprocessors};
}

}  // namespace unisono::internal
