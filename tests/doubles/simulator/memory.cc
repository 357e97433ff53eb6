// The simulated driver's allocations, copies, virtual memory and multicast objects.
#include "memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <utility>

#include "driver.hpp"

using namespace simulator;

namespace {

constexpr size_t kGranularity = 2 << 20;

// A memfd's length is the allocation's size times this constant, plus a code for its device. So a
// descriptor alone tells an importer both. The files are sparse.
constexpr size_t kDeviceCodes = 32;
constexpr int kMulticastObject = -2;

// The contents of a multicast object's own memory.
struct Object {
  struct Member {
    pid_t pid;
    int fd;
  };

  size_t devices;
  std::atomic<unsigned> added;
  std::array<Member, kDevices> bound;
};

// Never destroyed, because streams may still run while the process exits.
auto& mappings = *new std::map<uintptr_t, Mapping>();
auto& bound_memory = *new std::map<int, std::weak_ptr<Memory>>();  // by descriptor

using Handle = std::shared_ptr<Memory>;

Handle& handle_of(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<Handle*>(handle);
}

CUmemGenericAllocationHandle make_handle(Handle memory) {
  return reinterpret_cast<CUmemGenericAllocationHandle>(new Handle(std::move(memory)));
}

Object& object_of(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<Object*>(handle_of(handle)->data);
}

// Whether all devices have been added. Until then the real driver blocks a bind or a map, perhaps
// for ever, where the simulator returns an error.
bool is_complete(const Object& object) {
  return std::cmp_equal(std::popcount(object.added.load()), object.devices);
}

Handle create_memory(size_t bytes, int device) {
  const int fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
  if (ftruncate(fd, (bytes * kDeviceCodes) + device - kMulticastObject) != 0) std::abort();
  auto memory = std::make_shared<Memory>(fd);
  if (device != kMulticastObject)
    std::memset(memory->data, 0xcd, std::min<size_t>(bytes, 64 << 10));
  return memory;
}

bool lacks_room(size_t bytes) { return has_defect("out_of_memory") || bytes >> 36 != 0; }

CUdeviceptr allocate(size_t bytes, int device, bool for_graph = false) {
  const Handle memory = create_memory(bytes, device);
  const auto start = reinterpret_cast<uintptr_t>(memory->data);
  const std::scoped_lock lock(machine_mutex());
  mappings[start] = {start, bytes, device == kHost ? ~0U : 1U << device, memory, {}, for_graph};
  return start;
}

CUresult unmap(CUdeviceptr address) {
  const std::scoped_lock lock(machine_mutex());
  return mappings.erase(address) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Race-checks a copy within device memory, as the accesses of one thread of its stream.
void check_copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, int device) {
  static const ptx::Instruction kCopy = [] {
    ptx::Instruction copy;
    return copy.text = "cuMemcpyAsync", copy;
  }();
  const std::scoped_lock lock(machine_mutex());
  const std::array mapped{find_mapping(from, bytes, device), find_mapping(to, bytes, device)};
  if (mapped[0] == nullptr || mapped[1] == nullptr) return;
  ptx::StreamOrder& stream = ptx::StreamOrder::of_this_thread();
  ptx::ThreadOrder thread({static_cast<uint16_t>(device), stream.id, 0, 0}, stream);
  for (const bool writes : {false, true}) {
    const Mapping& mapping = *mapped.at(writes ? 1 : 0);
    const size_t start = (writes ? to : from) - mapping.start;
    for (size_t at = start; at < start + bytes; at += 16 - (at % 16)) {
      const auto length = static_cast<unsigned>(std::min(16 - (at % 16), start + bytes - at));
      mapping.memory->check.check({&kCopy, at, length, !writes, writes}, thread);
    }
  }
  stream.end_work({});
}

Handle open_member(Object::Member member) {
  if (member.pid == getpid()) return bound_memory.at(member.fd).lock();
  const std::string path =
      "/proc/" + std::to_string(member.pid) + "/fd/" + std::to_string(member.fd);
  return std::make_shared<Memory>(open(path.c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace

Memory::Memory(int file) : fd(file) {
  struct stat status{};
  if (fstat(fd, &status) != 0) std::abort();
  bytes = status.st_size / kDeviceCodes;
  device = static_cast<int>(status.st_size % kDeviceCodes) + kMulticastObject;
  data = static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
}

Memory::~Memory() {
  munmap(data, bytes);
  close(fd);
}

std::mutex& simulator::machine_mutex() {
  static std::mutex mutex;
  return mutex;
}

const Mapping* simulator::find_mapping(uintptr_t address, size_t bytes, int device) {
  const auto after = mappings.upper_bound(address);
  if (after == mappings.begin()) return nullptr;
  const Mapping& mapping = std::prev(after)->second;
  const bool allowed = ((mapping.devices >> device) & 1) != 0;
  return allowed && address - mapping.start + bytes <= mapping.bytes ? &mapping : nullptr;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  REQUIRE_NO_CAPTURE();
  if (bytesize == 0) return CUDA_ERROR_INVALID_VALUE;
  if (lacks_room(bytesize)) return CUDA_ERROR_OUT_OF_MEMORY;
  return *dptr = allocate(bytesize, current_context()->device), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
  REQUIRE_NO_CAPTURE();
  await_device();
  return unmap(dptr);
}

// Memory that CUDA does not know has zeros for all attributes.
// NOLINTNEXTLINE(readability-non-const-parameter): as cuda.h has it
CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute* attributes,
                                void** data, CUdeviceptr ptr) {
  const std::scoped_lock lock(machine_mutex());
  const Mapping* mapping = nullptr;
  for (int device = 0; device < kDevices && mapping == nullptr; ++device)
    mapping = find_mapping(ptr, 1, device);
  const int owner = mapping != nullptr && mapping->memory ? mapping->memory->device : kHost;
  for (unsigned i = 0; i < numAttributes; ++i) {
    auto& value = *static_cast<int*>(data[i]);
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      value = mapping == nullptr ? 0 : owner == kHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      value = std::max(owner, 0);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED) {
      value = 0;
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

// Memory that a graph allocates lasts as long as any copy of the graph's work, and is filled with
// junk at each launch.
CUresult cuMemAllocAsync(CUdeviceptr* dptr, size_t bytesize, CUstream hStream) {
  CUstreamCaptureStatus status{};
  if (const CUresult result = cuStreamIsCapturing(hStream, &status)) return result;
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (bytesize == 0) return *dptr = 0, CUDA_SUCCESS;
  if (lacks_room(bytesize)) return CUDA_ERROR_OUT_OF_MEMORY;
  const bool captured = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  const CUdeviceptr address = allocate(bytesize, current_context()->device, captured);
  const std::shared_ptr<void> memory(reinterpret_cast<void*>(address), [=](void* /*memory*/) {
    if (captured) unmap(address);
  });
  const CUresult result = enqueue(hStream, [=] { std::memset(memory.get(), 0xcd, bytesize); });
  if (result != CUDA_SUCCESS && !captured) unmap(address);
  return *dptr = result == CUDA_SUCCESS ? address : 0, result;
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
  CUstreamCaptureStatus status{};
  if (const CUresult result = cuStreamIsCapturing(hStream, &status)) return result;
  if (dptr == 0) return CUDA_SUCCESS;
  {
    const std::scoped_lock lock(machine_mutex());
    if (!mappings.contains(dptr)) return CUDA_ERROR_INVALID_VALUE;
    if (mappings[dptr].owned_by_graph) return CUDA_SUCCESS;
  }
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(hStream, [=] { unmap(dptr); });
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned /*Flags*/) {
  REQUIRE_NO_CAPTURE();
  return *pp = reinterpret_cast<void*>(allocate(bytesize, kHost)), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* p) { return cuMemFree(reinterpret_cast<CUdeviceptr>(p)); }

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return enqueue(hStream, [=] { std::memset(reinterpret_cast<void*>(dstDevice), uc, N); });
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  return enqueue(hStream, [=, context = current_context()] {
    check_copy(dst, src, ByteCount, context->device);
    std::memcpy(reinterpret_cast<void*>(dst), reinterpret_cast<void*>(src), ByteCount);
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* /*prop*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return *granularity = kGranularity, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long /*flags*/) {
  if (size == 0 || size % kGranularity != 0) return CUDA_ERROR_INVALID_VALUE;
  if (lacks_room(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = make_handle(create_memory(size, prop->location.id));
  handle_of(*handle)->shareable = prop->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return delete &handle_of(handle), CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*handleType*/,
                                      unsigned long long /*flags*/) {
  if (!handle_of(handle)->shareable) return CUDA_ERROR_INVALID_VALUE;
  return *static_cast<int*>(shareableHandle) = dup(handle_of(handle)->fd), CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType /*shHandleType*/) {
  const int fd = dup(static_cast<int>(reinterpret_cast<intptr_t>(osHandle)));
  if (fd < 0) return CUDA_ERROR_INVALID_VALUE;
  return *handle = make_handle(std::make_shared<Memory>(fd)), CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*addr*/, unsigned long long /*flags*/) {
  return *ptr = reinterpret_cast<CUdeviceptr>(
             mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
         CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  return munmap(reinterpret_cast<void*>(ptr), size), CUDA_SUCCESS;
}

// A multicast address stays unreadable, so that only the multimem instructions work on it.
CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t /*offset*/,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const Handle& memory = handle_of(handle);
  const std::scoped_lock lock(machine_mutex());
  Mapping mapping{ptr, size, 0, nullptr};
  if (memory->device != kMulticastObject) {
    if (size != memory->bytes) return CUDA_ERROR_NOT_SUPPORTED;
    mapping.memory = memory;
    if (mmap(reinterpret_cast<void*>(ptr), size, PROT_NONE, MAP_SHARED | MAP_FIXED, memory->fd,
             0) == MAP_FAILED)
      return CUDA_ERROR_OUT_OF_MEMORY;
  } else {
    if (!is_complete(object_of(handle))) return CUDA_ERROR_NOT_READY;
    for (const Object::Member member : object_of(handle).bound) {
      if (member.pid != 0) mapping.members.push_back(open_member(member));
    }
  }
  return mappings[ptr] = std::move(mapping), CUDA_SUCCESS;
}

// Unmapping waits for no kernel, so a kernel that still uses the range crashes.
CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  REQUIRE_NO_CAPTURE();
  const CUresult result = unmap(ptr);
  return mprotect(reinterpret_cast<void*>(ptr), size, PROT_NONE), result;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  const std::scoped_lock lock(machine_mutex());
  if (!mappings.contains(ptr) || count != 1) return CUDA_ERROR_INVALID_VALUE;
  Mapping& mapping = mappings[ptr];
  if (mapping.memory) {
    if (mapping.memory->device != desc->location.id && has_defect("no_peer_access"))
      return CUDA_ERROR_INVALID_DEVICE;
    mprotect(reinterpret_cast<void*>(ptr), size, PROT_READ | PROT_WRITE);
  }
  return mapping.devices |= 1U << desc->location.id, CUDA_SUCCESS;
}

CUresult cuMulticastGetGranularity(size_t* granularity, const CUmulticastObjectProp* /*prop*/,
                                   CUmulticastGranularity_flags /*option*/) {
  return *granularity = kGranularity, CUDA_SUCCESS;
}

namespace {

CUresult create_multicast(CUmemGenericAllocationHandle* mcHandle,
                          const CUmulticastObjectProp* prop) {
  if (prop->size % kGranularity != 0 || prop->numDevices < 2) return CUDA_ERROR_INVALID_VALUE;
  *mcHandle = make_handle(create_memory(sizeof(Object), kMulticastObject));
  return object_of(*mcHandle).devices = prop->numDevices, CUDA_SUCCESS;
}

}  // namespace

// The loader calls this at each dlsym, so the symbol can be missing.
extern "C" auto* find_multicast() { return has_defect("cuda_12") ? nullptr : &create_multicast; }
[[gnu::ifunc("find_multicast")]] CUresult cuMulticastCreate(CUmemGenericAllocationHandle* mcHandle,
                                                            const CUmulticastObjectProp* prop);

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle mcHandle, CUdevice dev) {
  const unsigned before = object_of(mcHandle).added.fetch_or(1U << dev);
  return ((before >> dev) & 1) != 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle mcHandle, size_t /*mcOffset*/,
                            CUmemGenericAllocationHandle memHandle, size_t /*memOffset*/,
                            size_t /*size*/, unsigned long long /*flags*/) {
  const Handle& memory = handle_of(memHandle);
  if (!is_complete(object_of(mcHandle))) return CUDA_ERROR_NOT_READY;
  if (!memory->shareable) return CUDA_ERROR_INVALID_VALUE;
  const std::scoped_lock lock(machine_mutex());
  bound_memory[memory->fd] = memory;
  return object_of(mcHandle).bound.at(memory->device) = {getpid(), memory->fd}, CUDA_SUCCESS;
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle mcHandle, CUdevice dev, size_t /*mcOffset*/,
                           size_t /*size*/) {
  return object_of(mcHandle).bound.at(dev) = {}, CUDA_SUCCESS;
}
