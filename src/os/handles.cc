// The system calls behind descriptors, shared-memory files and mappings.
#include "os/handles.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <set>

#include <fmt/format.h>

#include "core/errors.hpp"

namespace unisono::internal {

namespace {

// The descriptors that a forked child closes. Never destroyed, as a fork may come at any time.
class ClosedOnFork {
 public:
  static ClosedOnFork& get() {
    static auto* const instance = new ClosedOnFork();
    return *instance;
  }

  std::mutex mutex;
  std::set<int> descriptors;

 private:
  ClosedOnFork() {
    const auto in_child = [] {
      for (const int descriptor : get().descriptors) close(descriptor);
      get().descriptors.clear();
      get().mutex.unlock();
    };
    const int status =
        pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); }, in_child);
    if (status != 0) throw os_error("cannot watch for forks", status);
  }
};

}  // namespace

Fd::Fd(int fd) : fd_(fd) {
  if (fd < 0 || fd > STDERR_FILENO) return;
  fd_ = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  const int number = errno;
  close(fd);
  // All three numbers are taken, so that UCX's and other libraries' descriptors miss them too.
  while (fd >= 0 && fd <= STDERR_FILENO) fd = open("/", O_PATH | O_CLOEXEC);
  if (fd >= 0) close(fd);
  errno = number;
}

Fd Fd::close_on_fork(FunctionRef<int()> open) {
  const ForkGuard opener;
  const std::scoped_lock lock(ClosedOnFork::get().mutex);
  Fd fd(open());
  if (!fd) return fd;
  ClosedOnFork::get().descriptors.insert(fd.get());
  fd.opener_ = opener;
  return fd;
}

Fd::~Fd() {
  if (fd_ < 0 || (opener_ && opener_->inherited())) return;
  if (!opener_) {
    close(fd_);
    return;
  }
  const std::scoped_lock lock(ClosedOnFork::get().mutex);
  ClosedOnFork::get().descriptors.erase(fd_);
  close(fd_);
}

void allow_descriptors(size_t count) {
  constexpr size_t kForTheProgram = 512;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || count <= limit.rlim_cur / 4) return;
  limit.rlim_cur =
      std::min<rlim_t>(std::max<rlim_t>(limit.rlim_cur, count + kForTheProgram), limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

Fd duplicate(const Fd& fd) {
  Fd copy(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) throw os_error("cannot open a descriptor");
  return copy;
}

Fd create_memfd(size_t bytes, const char* label) {
  Fd fd(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd) throw os_error("cannot create shared memory");
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0)
    throw os_error("cannot seal shared memory");
  grow_memfd(fd, bytes);
  return fd;
}

void grow_memfd(const Fd& fd, size_t bytes) {
  // Past this limit ftruncate would not fail but raise SIGXFSZ, which ends the process.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    throw Error(
        Code::out_of_memory,
        fmt::format("{} bytes of shared memory are past the file size limit (ulimit -f)", bytes));
  }
  // EPERM comes from F_SEAL_SHRINK, and means that the file is already longer.
  while (ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 && errno != EPERM) {
    if (errno != EINTR) throw os_error("cannot size shared memory");
  }
}

void discard_pages(const Fd& fd, size_t offset, size_t bytes) {
  fallocate(fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

Mapping::Mapping(const Fd& fd, size_t bytes, size_t offset)
    : Mapping(PROT_READ | PROT_WRITE, fd ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              fd, bytes, offset) {}

Mapping Mapping::spare(const Fd& fd, size_t bytes, size_t offset) {
  return {PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, fd, bytes, offset};
}

bool Mapping::replace(std::byte* shared) {
  if (mprotect(data_, bytes_, PROT_READ | PROT_WRITE) != 0 ||
      mremap(data_, bytes_, bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, shared) == MAP_FAILED)
    return false;
  data_ = nullptr;
  return true;
}

Mapping::Mapping(int protection, int flags, const Fd& fd, size_t bytes, size_t offset)
    : bytes_(bytes) {
  void* data = mmap(nullptr, bytes, protection, flags, fd.get(), static_cast<off_t>(offset));
  if (data == MAP_FAILED) {
    const int number = errno;
    throw os_error(fmt::format("cannot map {} bytes", bytes), number);
  }
  data_ = static_cast<std::byte*>(data);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

uint64_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  uint64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> kibibytes;
  }
  return kibibytes << 10;
}

}  // namespace unisono::internal
