// Creates and maps the memory that the ranks of an NCCL double's communicator share.
#include "area.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <utility>

#include "double.hpp"

namespace nccl_double {
namespace {

constexpr off_t kAreaStride = off_t{128} << 20;
static_assert(sizeof(Shared) <= kAreaStride);

std::mutex areas_mutex;
auto& areas = *new std::map<std::pair<uint64_t, unsigned>, std::weak_ptr<Area>>();
auto& unclaimed = *new std::map<uint64_t, std::shared_ptr<Area>>();

std::string file_name(uint64_t nonce) { return "simulated-nccl-" + std::to_string(nonce); }

}  // namespace

Area::Area(uint64_t nonce, int fd, std::shared_ptr<Area> first, unsigned index)
    : nonce_(nonce),
      fd_(fd),
      first_(std::move(first)),
      shared_(static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED,
                                        fd, index * kAreaStride))) {
  require(shared_ != MAP_FAILED, "cannot map shared memory");
}

Area::~Area() {
  munmap(shared_, sizeof(Shared));
  if (!first_) close(fd_);
}

Id Area::create() {
  std::random_device random;
  const uint64_t nonce = (uint64_t{random()} << 32) | random();
  const int fd = memfd_create(file_name(nonce).c_str(), MFD_CLOEXEC);
  require(fd >= 0 && ftruncate(fd, kAreaStride << 20) == 0, "cannot create shared memory");
  const std::scoped_lock lock(areas_mutex);
  areas[{nonce, 0}] = unclaimed[nonce] = std::make_shared<Area>(nonce, fd, nullptr, 0);
  return {getpid(), fd, nonce};
}

std::shared_ptr<Area> Area::open(const Id& id) {
  const std::scoped_lock lock(areas_mutex);
  std::shared_ptr<Area> area = areas[{id.nonce, 0}].lock();
  unclaimed.erase(id.nonce);
  if (area) return area;
  // The process that created the id may reuse the descriptor at any time, so the file's name is
  // checked before and after opening it.
  const auto path = [](pid_t pid, int fd) {
    return "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  };
  const auto is_ours = [&](pid_t pid, int fd) {
    std::error_code ignored;
    return std::filesystem::read_symlink(path(pid, fd), ignored)
        .string()
        .starts_with("/memfd:" + file_name(id.nonce) + ' ');
  };
  if (!is_ours(id.pid, id.fd)) return nullptr;
  const int fd = ::open(path(id.pid, id.fd).c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return nullptr;
  if (!is_ours(getpid(), fd)) return close(fd), nullptr;
  areas[{id.nonce, 0}] = area = std::make_shared<Area>(id.nonce, fd, nullptr, 0);
  return area;
}

std::shared_ptr<Area> Area::open(const std::shared_ptr<Area>& relative, unsigned index) {
  const std::shared_ptr<Area>& first = relative->first_ ? relative->first_ : relative;
  const std::scoped_lock lock(areas_mutex);
  std::weak_ptr<Area>& known = areas[{first->nonce_, index}];
  std::shared_ptr<Area> area = known.lock();
  if (!area) known = area = std::make_shared<Area>(first->nonce_, first->fd_, first, index);
  return area;
}

}  // namespace nccl_double
