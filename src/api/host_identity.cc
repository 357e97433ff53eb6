// For <unisono/mpi.hpp>, which cannot be included here.
#include <sys/stat.h>

#include <fstream>

#include <unisono/export.h>

#include "base/random.hpp"
#include "network/wire.hpp"

namespace unisono::internal {

UNISONO_API uint64_t host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  return decode<uint64_t>(encode(digest(boot + std::to_string(network.st_ino))));
}

}  // namespace unisono::internal
