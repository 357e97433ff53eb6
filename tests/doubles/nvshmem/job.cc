// The NVSHMEM double's initialisation and finalize, and the checks that all calls share. A job is
// one memfd, which its unique id names.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <set>
#include <string>
#include <thread>

#include "double.hpp"

using namespace nvshmem_double;
using simulator::current_context;
using simulator::has_defect;

namespace {

constexpr size_t kFileBytes = sizeof(Shared) + (kMostPes * kHeapBytes);
constexpr size_t kMappingBytes = kFileBytes + alignof(Shared);

struct Id {
  pid_t pid;
  int fd;
  ino_t inode;
};

std::atomic<bool> entered;
std::atomic<unsigned> tsan_order;
std::atomic<int> starts;

template <class T>
bool has_version(const T& object) {
  return object.version == (1 << 16) + sizeof(T);
}

ino_t inode_of(int fd) {
  struct stat status{};
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

void map_job(const Id& id) {
  const std::string path = "/proc/" + std::to_string(id.pid) + "/fd/" + std::to_string(id.fd);
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(fd >= 0 && inode_of(fd) == id.inode, "the unique id is made up, spent or orphaned");
  void* start = job.mapping =
      mmap(nullptr, kMappingBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "there is no address space for the heaps");
  size_t space = kMappingBytes;
  job.shared =
      static_cast<Shared*>(mmap(std::align(alignof(Shared), kFileBytes, start, space), kFileBytes,
                                PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0));
  close(fd);
}

void bootstrap(unsigned flags, const nvshmemx_init_attr_t* attr) {
  require(flags == NVSHMEMX_INIT_WITH_UNIQUEID && attr != nullptr, "only unique ids can bootstrap");
  const nvshmemx_uniqueid_args_t& args = attr->args.uid_args;
  require(args.id != nullptr, "the attributes have no unique id");
  require(
      has_version(*attr) && has_version(attr->args) && has_version(args) && has_version(*args.id),
      "a struct has the wrong version");
  Id id{};
  std::memcpy(&id, args.id->internal, sizeof(id));
  map_job(id);
  job.pe = args.myrank;
  job.pes = args.nranks;
  job.uses_nccl = std::getenv("NVSHMEM_DISABLE_NCCL") == nullptr;
  job.teams[NVSHMEM_TEAM_WORLD] =
      std::make_shared<Team>(job.shared->teams[0], job.pe, job.pes, Kind::bootstrap);
  if (id.pid == getpid()) close(id.fd);
  job.status = NVSHMEM_STATUS_IS_BOOTSTRAPPED;
}

void set_up_device() {
  synchronize_device();
  world().states[job.pe].device = job.device = current_context()->device;
  world().meet({Kind::init});
  std::set<int> devices;
  for (int pe = 0; pe < job.pes; ++pe) devices.insert(world().states[pe].device);
  job.status =
      std::ssize(devices) == job.pes ? NVSHMEM_STATUS_IS_INITIALIZED : NVSHMEM_STATUS_LIMITED_MPG;
  ++starts;
}

bool is_on_its_device() {
  return current_context() != nullptr && current_context()->device == job.device;
}

}  // namespace

void nvshmem_double::require(bool condition, const char* message, std::source_location where) {
  if (condition) return;
  std::fprintf(stderr, "NVSHMEM misused on PE %d: %s, in %s\n", job.pe, message,
               where.function_name());
  std::abort();
}

Entry::Entry(Needs needs, std::source_location where) {
  require(!entered.exchange(true), "two threads are inside at once", where);
  require(needs < initialised || job.status >= NVSHMEM_STATUS_IS_INITIALIZED,
          "it is not initialised", where);
  require(needs < same_device || is_on_its_device(), "its device is not current", where);
  require(needs < own_device || job.status != NVSHMEM_STATUS_LIMITED_MPG,
          "PEs that share a device cannot make this call", where);
}

Entry::~Entry() { entered = false; }

void nvshmem_double::submit(CUstream stream, std::function<void()> work) {
  require(simulator::enqueue(stream, std::move(work)) == CUDA_SUCCESS,
          "the stream is not of the current context");
}

void nvshmem_double::synchronize_device() {
  require(cuCtxSynchronize() == CUDA_SUCCESS, "there is no context, or a stream is capturing");
}

void nvshmem_double::order_for_tsan() { ++tsan_order; }

void nvshmem_double::wait_until(const std::function<bool()>& ready) {
  for (int pause = 20; !ready(); pause = std::min(2 * pause, 1000))
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
  order_for_tsan();
}

void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
  *major = NVSHMEM_VENDOR_MAJOR_VERSION;
  *minor = NVSHMEM_VENDOR_MINOR_VERSION;
  *patch = NVSHMEM_VENDOR_PATCH_VERSION;
}

int nvshmemx_get_uniqueid(nvshmemx_uniqueid_t* uniqueid) {
  const Entry entry(Entry::nothing);
  require(has_version(*uniqueid), "the unique id has the wrong version");
  if (has_defect("nvshmem_id")) return NVSHMEMX_ERROR_INTERNAL;
  const int fd = memfd_create("simulated-nvshmem", MFD_CLOEXEC);
  require(ftruncate(fd, kFileBytes) == 0, "there is no memfd for the heaps");
  const Id id{getpid(), fd, inode_of(fd)};
  return std::memcpy(uniqueid->internal, &id, sizeof(id)), 0;
}

int nvshmemx_set_attr_uniqueid_args(const int myrank, const int nranks,
                                    const nvshmemx_uniqueid_t* uniqueid,
                                    nvshmemx_init_attr_t* attr) {
  const Entry entry(Entry::nothing);
  attr->args.uid_args.id = const_cast<nvshmemx_uniqueid_t*>(uniqueid);
  attr->args.uid_args.myrank = myrank;
  attr->args.uid_args.nranks = nranks;
  return 0;
}

// A failed initialisation takes a reference too. Once the bootstrap is done, the arguments are
// ignored.
int nvshmemx_hostlib_init_attr(unsigned int flags, nvshmemx_init_attr_t* attr) {
  const Entry entry(Entry::nothing);
  require(current_context() != nullptr, "no context is current");
  ++job.references;
  if (job.status == NVSHMEM_STATUS_NOT_INITIALIZED) {
    if (has_defect("nvshmem_bootstrap")) return NVSHMEMX_ERROR_INTERNAL;
    bootstrap(flags, attr);
  }
  if (job.status == NVSHMEM_STATUS_IS_BOOTSTRAPPED) {
    if (has_defect("nvshmem_device")) return 0;
    set_up_device();
  }
  return require(is_on_its_device(), "its device is not current"), 0;
}

int nvshmemx_init_status() {
  const Entry entry(Entry::nothing);
  return job.status;
}

// A job that got no further than the bootstrap stays bootstrapped.
void nvshmemx_hostlib_finalize() {
  const Entry entry(Entry::nothing);
  require(job.references > 0, "it is not initialised");
  if (--job.references > 0) return;
  require(job.status != NVSHMEM_STATUS_NOT_INITIALIZED, "the last finalize needs a bootstrap");
  world().meet({Kind::finalize});
  if (job.status == NVSHMEM_STATUS_IS_BOOTSTRAPPED) return;
  require(is_on_its_device(), "its device is not current");
  synchronize_device();
  world().meet({Kind::finalize});
  for (const auto& [handle, team] : job.teams) team->destroyed = true;
  job.teams.clear();
  const std::scoped_lock lock(job.mutex);
  job.allocations.clear();
  munmap(job.mapping, kMappingBytes);
  job.status = NVSHMEM_STATUS_NOT_INITIALIZED;
}

int nvshmem_double_starts() { return starts; }
