#include "base/handles.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fmt/format.h>

#include "base/errors.hpp"

namespace unisono::internal {

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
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
  // The seal answers EPERM if it is longer already.
  while (ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 && errno != EPERM) {
    if (errno != EINTR) throw os_error("cannot size shared memory");
  }
}

void discard_pages(const Fd& fd, size_t offset, size_t bytes) {
  fallocate(fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

Mapping::Mapping(const Fd& fd, size_t bytes, size_t offset) : bytes_(bytes) {
  const int flags = fd ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd.get(), static_cast<off_t>(offset));
  if (data == MAP_FAILED) {
    const int number = errno;
    throw os_error(fmt::format("cannot map {} bytes", bytes), number);
  }
  data_ = static_cast<std::byte*>(data);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

}  // namespace unisono::internal
