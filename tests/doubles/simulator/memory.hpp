// The memory that kernels can address. Device addresses are addresses of the host process too.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ptx/race_check.hpp"

namespace simulator {

// The device number of host memory.
inline constexpr int kHost = -1;

// One physical allocation: a memfd, which another process can map.
struct Memory {
  explicit Memory(int file);
  Memory(const Memory&) = delete;
  ~Memory();

  int fd;
  size_t bytes;
  int device;
  std::byte* data;
  bool shareable = true;
  ptx::RaceCheck check = {};
};

struct Mapping {
  uintptr_t start;
  size_t bytes;
  unsigned devices;                // a bit for each device that may use the range
  std::shared_ptr<Memory> memory;  // null at a multicast address
  std::vector<std::shared_ptr<Memory>> members = {};  // the memory bound to a multicast address
  bool owned_by_graph = false;
};

// Guards the mappings. Kernels hold this mutex while they run, so one GPU thread is interpreted at
// a time.
std::mutex& machine_mutex();

// Null unless `device` may use all of the range.
const Mapping* find_mapping(uintptr_t address, size_t bytes, int device);

}  // namespace simulator
