// Device memory is a memfd, which another process opens through /proc.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "device.hpp"
#include "driver.hpp"

using namespace simulator;

namespace {

constexpr size_t kGranularity = 2 << 20;

struct File {
  int open() const {
    return ::open(("/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd)).c_str(), O_RDWR);
  }

  pid_t pid;
  int fd;
  size_t bytes;
};

// The contents of a multicast object's own memfd.
struct Object {
  size_t devices;
  std::atomic<unsigned> added;
  std::array<File, kDevices> bound;
};

struct Range {
  File file;
  int device;
  std::vector<char*> places = {};  // of a multicast address
  bool owned_by_graph = false;
};

std::mutex ranges_mutex;
auto& ranges = *new std::map<CUdeviceptr, Range>();  // streams may still run during exit
std::map<int, CUdeviceptr> mapped_at;                // by the descriptor of a handle

File create_file(size_t bytes) {
  const int fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
  return {getpid(), ftruncate(fd, static_cast<off_t>(bytes)) == 0 ? fd : -1, bytes};
}

char* map_file(int fd, size_t bytes, void* at = nullptr) {
  return static_cast<char*>(
      mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at != nullptr ? MAP_FIXED : 0), fd, 0));
}

CUdeviceptr add_range(File file) {
  const auto address = reinterpret_cast<CUdeviceptr>(map_file(file.fd, file.bytes));
  const std::scoped_lock lock(ranges_mutex);
  ranges[address] = {file, current_context()->device};
  return address;
}

CUresult remove_range(CUdeviceptr address) {
  const std::scoped_lock lock(ranges_mutex);
  const auto range = ranges.extract(address);
  if (!range) return CUDA_ERROR_INVALID_VALUE;
  munmap(reinterpret_cast<void*>(address), range.mapped().file.bytes);
  return close(range.mapped().file.fd), CUDA_SUCCESS;
}

CUresult free_range(CUdeviceptr address) {
  REQUIRE_IDLE_CONTEXT();
  return remove_range(address);
}

std::pair<const Range*, size_t> find_range(const void* pointer) {
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const auto after = ranges.upper_bound(address);
  if (after == ranges.begin() ||
      address - std::prev(after)->first >= std::prev(after)->second.file.bytes)
    return {};
  return {&std::prev(after)->second, address - std::prev(after)->first};
}

// A handle is a descriptor.
template <class Body>
CUresult with_object(CUmemGenericAllocationHandle handle, const Body& body) {
  auto* object = reinterpret_cast<Object*>(map_file(static_cast<int>(handle), sizeof(Object)));
  const CUresult result = body(*object);
  return munmap(object, sizeof(Object)), result;
}

// The real driver would block, perhaps for ever.
bool is_complete(const Object& object) {
  return std::cmp_equal(std::popcount(object.added.load()), object.devices);
}

}  // namespace

bool simulator::is_accessible(const void* address) {
  const std::scoped_lock lock(ranges_mutex);
  const Range* range = find_range(address).first;
  return range != nullptr && ((current_context()->peers >> range->device) & 1) != 0;
}

// Without a lock, which would order the devices' accesses and so hide races.
int simulator::resolve_multicast(const void* address, void** places) {
  thread_local std::pair<const char*, Range> last;
  auto& [start, range] = last;
  const auto* byte = static_cast<const char*>(address);
  if (start == nullptr || byte < start || byte >= start + range.file.bytes) {
    const std::scoped_lock lock(ranges_mutex);
    const auto [found, offset] = find_range(address);
    if (found == nullptr || found->places.empty()) std::abort();
    last = {byte - offset, *found};
  }
  for (char* place : range.places) *places++ = place + (byte - start);
  return static_cast<int>(range.places.size());
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  REQUIRE_IDLE_CONTEXT();
  if (bytesize == 0) return CUDA_ERROR_INVALID_VALUE;
  if (has_defect("out_of_memory")) return CUDA_ERROR_OUT_OF_MEMORY;
  *dptr = add_range(create_file(bytesize));
  return std::memset(reinterpret_cast<void*>(*dptr), 0xcd, std::min<size_t>(bytesize, 64 << 10)),
         CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) { return free_range(dptr); }

// A graph's memory lasts as long as any copy of its work, and is junk again at each launch.
CUresult cuMemAllocAsync(CUdeviceptr* dptr, size_t bytesize, CUstream hStream) {
  CUstreamCaptureStatus status{};
  if (const CUresult result = cuStreamIsCapturing(hStream, &status)) return result;
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (bytesize == 0) return *dptr = 0, CUDA_SUCCESS;
  if (has_defect("out_of_memory")) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUdeviceptr address = add_range(create_file(bytesize));
  const bool captured = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  {
    const std::scoped_lock lock(ranges_mutex);
    ranges[address].owned_by_graph = captured;
  }
  const std::shared_ptr<void> memory(reinterpret_cast<void*>(address), [=](void* /*memory*/) {
    if (captured) remove_range(address);
  });
  const CUresult result = enqueue(hStream, [=] { std::memset(memory.get(), 0xcd, bytesize); });
  if (result != CUDA_SUCCESS && !captured) remove_range(address);
  return *dptr = result == CUDA_SUCCESS ? address : 0, result;
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
  CUstreamCaptureStatus status{};
  if (const CUresult result = cuStreamIsCapturing(hStream, &status)) return result;
  if (dptr == 0) return CUDA_SUCCESS;
  {
    const std::scoped_lock lock(ranges_mutex);
    if (!ranges.contains(dptr)) return CUDA_ERROR_INVALID_VALUE;
    if (ranges[dptr].owned_by_graph) return CUDA_SUCCESS;
  }
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(hStream, [=] { remove_range(dptr); });
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned /*Flags*/) {
  REQUIRE_IDLE_CONTEXT();
  return *pp = std::malloc(bytesize), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* p) { return std::free(p), CUDA_SUCCESS; }

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return enqueue(hStream, [=] { std::memset(reinterpret_cast<void*>(dstDevice), uc, N); });
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  return enqueue(hStream, [=] {
    std::memcpy(reinterpret_cast<void*>(dst), reinterpret_cast<void*>(src), ByteCount);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  const std::scoped_lock lock(ranges_mutex);
  if (!ranges.contains(dptr)) return CUDA_ERROR_INVALID_VALUE;
  return std::memcpy(pHandle, &ranges[dptr].file, sizeof(File)), CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pdptr, CUipcMemHandle handle, unsigned Flags) {
  REQUIRE_IDLE_CONTEXT();
  File file{};
  std::memcpy(&file, &handle, sizeof(file));
  if (file.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (Flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || has_defect("no_peer_access"))
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const int fd = file.open();
  if (fd < 0) return CUDA_ERROR_INVALID_HANDLE;
  return *pdptr = add_range({getpid(), fd, file.bytes}), CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) { return free_range(dptr); }

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long /*flags*/) {
  if (size % kGranularity != 0 || prop->requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE)
    return CUDA_ERROR_INVALID_VALUE;
  return *handle = create_file(size).fd, CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return close(static_cast<int>(handle)), CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*handleType*/,
                                      unsigned long long /*flags*/) {
  return *static_cast<int*>(shareableHandle) = dup(static_cast<int>(handle)), CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType /*shHandleType*/) {
  return *handle = dup(static_cast<int>(reinterpret_cast<intptr_t>(osHandle))), CUDA_SUCCESS;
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
  const auto fd = static_cast<int>(handle);
  struct stat status{};
  fstat(fd, &status);
  const std::scoped_lock lock(ranges_mutex);
  Range& range = ranges[ptr] = {{getpid(), fd, size}, current_context()->device};
  if (status.st_size != sizeof(Object)) {
    mapped_at[fd] = ptr;
    return mprotect(map_file(fd, size, reinterpret_cast<void*>(ptr)), size, PROT_NONE),
           CUDA_SUCCESS;
  }
  return with_object(handle, [&](const Object& object) {
    if (!is_complete(object)) return CUDA_ERROR_NOT_READY;
    for (const File& file : object.bound) {
      if (file.bytes == 0) continue;
      // Within a process, the owner's own address lets ThreadSanitizer see that it is one memory.
      const int opened = file.pid == getpid() ? -1 : file.open();
      range.places.push_back(opened < 0 ? reinterpret_cast<char*>(mapped_at.at(file.fd))
                                        : map_file(opened, size));
      if (opened >= 0) close(opened);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  const std::scoped_lock lock(ranges_mutex);
  mprotect(reinterpret_cast<void*>(ptr), size, PROT_NONE);
  return ranges.erase(ptr) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* /*desc*/,
                        size_t /*count*/) {
  const std::scoped_lock lock(ranges_mutex);
  if (!ranges.contains(ptr)) return CUDA_ERROR_INVALID_VALUE;
  if (ranges[ptr].places.empty())
    mprotect(reinterpret_cast<void*>(ptr), size, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

CUresult cuMulticastGetGranularity(size_t* granularity, const CUmulticastObjectProp* /*prop*/,
                                   CUmulticastGranularity_flags /*option*/) {
  return *granularity = kGranularity, CUDA_SUCCESS;
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* mcHandle,
                           const CUmulticastObjectProp* prop) {
  if (prop->size % kGranularity != 0 || prop->numDevices < 2) return CUDA_ERROR_INVALID_VALUE;
  *mcHandle = create_file(sizeof(Object)).fd;
  return with_object(
      *mcHandle, [&](Object& object) { return object.devices = prop->numDevices, CUDA_SUCCESS; });
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle mcHandle, CUdevice dev) {
  return with_object(mcHandle, [&](Object& object) {
    return ((object.added.fetch_or(1U << dev) >> dev) & 1) != 0 ? CUDA_ERROR_INVALID_VALUE
                                                                : CUDA_SUCCESS;
  });
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle mcHandle, size_t /*mcOffset*/,
                            CUmemGenericAllocationHandle memHandle, size_t /*memOffset*/,
                            size_t size, unsigned long long /*flags*/) {
  return with_object(mcHandle, [&](Object& object) {
    if (!is_complete(object)) return CUDA_ERROR_NOT_READY;
    return object.bound.at(current_context()->device) = {getpid(), static_cast<int>(memHandle),
                                                         size},
           CUDA_SUCCESS;
  });
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle mcHandle, CUdevice dev, size_t /*mcOffset*/,
                           size_t /*size*/) {
  return with_object(mcHandle,
                     [&](Object& object) { return object.bound.at(dev) = {}, CUDA_SUCCESS; });
}
