// Sets up a multicast object across the ranks. The driver blocks a bind or a map, with no deadline,
// until every device has been added. So adding the devices is a step of its own, which all ranks
// finish first.
#include "cuda/driver/multicast.hpp"

#include "cuda/driver/virtual_memory.hpp"

namespace unisono::internal {

Multicast::Multicast(const Steps& steps, const Device& device, size_t bytes) : resources_(device) {
  // A driver can advertise multicast on a machine whose NVSwitch is not set up for it. So any error
  // but a lack of memory is reported as `unsupported`.
  const auto on_the_switch = [&](const auto& body) {
    steps.together([&] {
      const auto cause = caught(body);
      if (!cause) return;
      if (cause->code() == Code::out_of_memory) throw Error(*cause);
      throw Error(Code::unsupported,
                  fmt::format("multimem needs its GPUs on one switch: {}", cause->what()));
    });
  };
  size_t unit = 0;
  MemoryHandle object = 0;
  on_the_switch([&] {
    CUmulticastObjectProp shape{};
    shape.numDevices = steps.size();
    shape.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    shape.size = bytes;
    UNISONO_CUDA(cuMulticastGetGranularity, &unit, &shape, CU_MULTICAST_GRANULARITY_MINIMUM);
    shape.size = bytes = (bytes + unit - 1) / unit * unit;
    if (steps.rank() != 0) return;
    UNISONO_CUDA(cuMulticastCreate, &object, &shape);
    resources_.release_with(driver().cuMemRelease, object);
  });
  const MemoryHandle imported =
      HandleExchange(steps).share(0, object, [](int rank) { return rank != 0; }, resources_);
  if (steps.rank() != 0) object = imported;
  on_the_switch([&] { UNISONO_CUDA(cuMulticastAddDevice, object, device.handle); });

  const auto map = [&](MemoryHandle handle) {
    std::byte* const address = map_memory(handle, bytes, unit, resources_);
    allow_access(device, {address, bytes});
    return address;
  };
  on_the_switch([&] {
    // A multicast object that is shared between processes binds only shareable memory.
    const MemoryHandle memory = create_memory(device, bytes, true, resources_);
    UNISONO_CUDA(cuMulticastBindMem, object, 0, memory, 0, bytes, 0);
    resources_.release_with(driver().cuMulticastUnbind, object, device.handle, size_t{0}, bytes);
    own_ = map(memory);
  });
  on_the_switch([&] { all_ = map(object); });
}

}  // namespace unisono::internal
