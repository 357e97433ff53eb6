#include "base/handles.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fmt/core.h>

#include "base/errors.hpp"

namespace unisono::internal {

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

Fd create_memfd(size_t bytes) {
  // Past this limit ftruncate would not fail but raise SIGXFSZ, which ends the process.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    throw Error(
        Code::out_of_memory,
        fmt::format("{} bytes of shared memory are past the file size limit (ulimit -f)", bytes));
  }
  Fd fd(memfd_create("unisono", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd) throw os_error("cannot create shared memory");
  while (ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) throw os_error("cannot size shared memory");
  }
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw os_error("cannot seal shared memory");
  }
  return fd;
}

Mapping::Mapping(const Fd& fd, size_t bytes) : bytes_(bytes) {
  const int flags = fd ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd.get(), 0);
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
