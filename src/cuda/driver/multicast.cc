// Binding and mapping would block until every device has been added, with no deadline. The steps
// make sure that they have been.
#include "cuda/driver/multicast.hpp"

#include "base/courier.hpp"

namespace unisono::internal {

Multicast::Multicast(const Steps& steps, const Device& device, size_t bytes)
    : device_(device), resources_(device) {
  constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  CUmulticastObjectProp shape{};
  std::optional<Inbox> inbox;
  const std::vector<Invitation> inboxes = steps.gather([&] {
    int possible = 0;
    UNISONO_CUDA(cuDeviceGetAttribute, &possible, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
                 device.handle);
    if (possible == 0)
      throw Error(Code::unsupported, "its GPU has no multicast, which multimem needs");
    shape.numDevices = steps.size();
    shape.handleTypes = kByDescriptor;
    shape.size = bytes;
    UNISONO_CUDA(cuMulticastGetGranularity, &granularity_, &shape,
                 CU_MULTICAST_GRANULARITY_MINIMUM);
    shape.size = bytes_ = (bytes + granularity_ - 1) / granularity_ * granularity_;
    return inbox.emplace().invitation();
  });

  CUmemGenericAllocationHandle object = 0;
  steps.together([&] {
    if (steps.rank() != 0) return;
    UNISONO_CUDA(cuMulticastCreate, &object, &shape);
    resources_.release_with(driver().cuMemRelease, object);
    int exported = -1;
    UNISONO_CUDA(cuMemExportToShareableHandle, &exported, object, kByDescriptor, 0);
    const Fd descriptor(exported);
    for (int rank = 1; rank < steps.size(); ++rank) deliver(inboxes[rank], descriptor);
  });

  steps.together([&] {
    if (steps.rank() != 0) {
      const Fd descriptor = inbox->collect();
      require_delivered(descriptor);
      UNISONO_CUDA(cuMemImportFromShareableHandle, &object,
                   reinterpret_cast<void*>(intptr_t{descriptor.get()}), kByDescriptor);
      resources_.release_with(driver().cuMemRelease, object);
    }
    if (const auto cause =
            caught([&] { UNISONO_CUDA(cuMulticastAddDevice, object, device.handle); })) {
      throw Error(
          Code::unsupported,
          fmt::format("multimem needs a GPU for each rank, on one switch: {}", cause->what()));
    }
  });

  steps.together([&] {
    CUmemAllocationProp kind{};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.requestedHandleTypes = kByDescriptor;  // a shared object binds only shareable memory
    kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind.location.id = device.handle;
    CUmemGenericAllocationHandle memory = 0;
    UNISONO_CUDA(cuMemCreate, &memory, bytes_, &kind, 0);
    resources_.release_with(driver().cuMemRelease, memory);
    UNISONO_CUDA(cuMulticastBindMem, object, 0, memory, 0, bytes_, 0);
    resources_.release_with(driver().cuMulticastUnbind, object, device.handle, size_t{0}, bytes_);
    own_ = map(memory);
  });
  steps.together([&] { all_ = map(object); });
}

void* Multicast::map(CUmemGenericAllocationHandle handle) {
  CUdeviceptr address = 0;
  UNISONO_CUDA(cuMemAddressReserve, &address, bytes_, granularity_, 0, 0);
  resources_.release_with(driver().cuMemAddressFree, address, bytes_);
  UNISONO_CUDA(cuMemMap, address, bytes_, 0, handle, 0);
  resources_.release_with(driver().cuMemUnmap, address, bytes_);
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device_.handle;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  UNISONO_CUDA(cuMemSetAccess, address, bytes_, &access, 1);
  return reinterpret_cast<void*>(address);
}

}  // namespace unisono::internal
