// Creates and maps virtual memory allocations, and passes them between processes as descriptors.
#include "cuda/driver/virtual_memory.hpp"

namespace unisono::internal {
namespace {

constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp memory_on(const Device& device) {
  CUmemAllocationProp kind{};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  kind.location.id = device.handle;
  return kind;
}

}  // namespace

size_t granularity_of(const Device& device) {
  const CUmemAllocationProp kind = memory_on(device);
  size_t granularity = 0;
  UNISONO_CUDA(cuMemGetAllocationGranularity, &granularity, &kind,
               CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  return granularity;
}

MemoryHandle create_memory(const Device& device, size_t bytes, bool shareable, Resources& owner) {
  CUmemAllocationProp kind = memory_on(device);
  kind.requestedHandleTypes = shareable ? kByDescriptor : CU_MEM_HANDLE_TYPE_NONE;
  MemoryHandle handle = 0;
  check_allocation(driver().cuMemCreate(&handle, bytes, &kind, 0), "cuMemCreate", bytes, device);
  owner.release_with(driver().cuMemRelease, handle);
  return handle;
}

std::byte* map_memory(MemoryHandle handle, size_t bytes, size_t alignment, Resources& owner) {
  CUdeviceptr address = 0;
  UNISONO_CUDA(cuMemAddressReserve, &address, bytes, alignment, 0, 0);
  owner.release_with(driver().cuMemAddressFree, address, bytes);
  UNISONO_CUDA(cuMemMap, address, bytes, 0, handle, 0);
  owner.release_with(driver().cuMemUnmap, address, bytes);
  return reinterpret_cast<std::byte*>(address);
}

void allow_access(const Device& device, Bytes mapping) {
  CUmemAccessDesc access{};
  access.location = memory_on(device).location;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  UNISONO_CUDA(cuMemSetAccess, reinterpret_cast<CUdeviceptr>(mapping.data()), mapping.size(),
               &access, 1);
}

HandleExchange::HandleExchange(const Steps& steps) : steps_(steps) {
  inboxes_ = steps.gather([&] { return inbox_.emplace().token(); });
}

MemoryHandle HandleExchange::share(int root, MemoryHandle handle,
                                   FunctionRef<bool(int rank)> is_receiver,
                                   Resources& owner) const {
  steps_.together([&] {
    if (steps_.rank() != root) return;
    int exported = -1;
    UNISONO_CUDA(cuMemExportToShareableHandle, &exported, handle, kByDescriptor, 0);
    const Fd descriptor(exported);
    for (int rank = 0; rank < steps_.size(); ++rank) {
      if (is_receiver(rank)) deliver(inboxes_[rank], descriptor);
    }
  });
  MemoryHandle imported = 0;
  steps_.together([&] {
    if (!is_receiver(steps_.rank())) return;
    const Fd descriptor = inbox_->collect();
    require_delivered(descriptor);
    const CUresult result = driver().cuMemImportFromShareableHandle(
        &imported, reinterpret_cast<void*>(intptr_t{descriptor.get()}), kByDescriptor);
    if (const auto cause = caught([&] { check_cuda(result, "cuMemImportFromShareableHandle"); }))
      throw unreachable(root, cause->what());
    owner.release_with(driver().cuMemRelease, imported);
  });
  return imported;
}

}  // namespace unisono::internal
