// The NVSHMEM double's symmetric heap. All PEs make the same requests, so first fit gives them the
// same offsets.
#include <algorithm>
#include <bit>
#include <cstring>

#include "double.hpp"

using namespace nvshmem_double;

namespace {

size_t offset_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(job.heap(job.pe));
}

std::byte* allocate(size_t alignment, size_t bytes) {
  const std::scoped_lock lock(job.mutex);
  size_t start = 0;
  for (const auto& [offset, length] : job.allocations) {
    if (start <= offset && bytes <= offset - start) break;
    start = (offset + length + alignment - 1) / alignment * alignment;
  }
  if (bytes > kHeapBytes - start) return nullptr;
  job.allocations[start] = bytes;
  return job.heap(job.pe) + start;
}

}  // namespace

Symmetric::Symmetric(const void* address, size_t size, size_t alignment)
    : offset(size == 0 ? 0 : offset_of(address)), bytes(size) {
  require(offset % alignment == 0, "an address is not aligned for its type");
  on(job.pe);
}

std::byte* Symmetric::on(int pe) const {
  const std::scoped_lock lock(job.mutex);
  require(pe >= 0 && pe < job.pes, "there is no such PE");
  const auto holds_it = [&](const auto& allocation) {
    const auto [start, length] = allocation;
    return offset >= start && bytes <= length && offset - start <= length - bytes;
  };
  require(bytes == 0 || std::ranges::any_of(job.allocations, holds_it),
          "a range is not within a live symmetric allocation");
  return job.heap(pe) + offset;
}

// Allocating and freeing use the world team, and wait for no stream.
void* nvshmem_align(size_t alignment, size_t size) {
  const Entry entry(Entry::same_device);
  if (size == 0) return nullptr;
  require(
      std::has_single_bit(alignment) && alignment >= sizeof(void*) && alignment <= alignof(Shared),
      "the alignment is not a power of two from 8 bytes to 2 MiB");
  std::byte* memory = allocate(alignment, size);
  if (memory != nullptr) {
    // Fill only the two ends with junk, so that a huge allocation stays sparse.
    const size_t junk = std::min<size_t>(size, 1 << 20);
    std::memset(memory, kJunk, junk);
    std::memset(memory + size - junk, kJunk, junk);
  }
  world().meet({Kind::align, {alignment, size}});
  return memory;
}

void nvshmem_free(void* ptr) {
  const Entry entry(Entry::same_device);
  if (ptr == nullptr) return;
  world().meet({Kind::free, {offset_of(ptr)}});
  const std::scoped_lock lock(job.mutex);
  require(job.allocations.erase(offset_of(ptr)) == 1, "the address is not that of an allocation");
}

void* nvshmem_ptr(const void* ptr, int pe) {
  const Entry entry(Entry::initialised);
  if (offset_of(ptr) >= kHeapBytes) return nullptr;
  std::byte* address = Symmetric(ptr, 1).on(pe);
  return pe != job.pe && simulator::has_defect("nvshmem_remote") ? nullptr : address;
}

size_t nvshmem_double_heap_in_use() {
  const std::scoped_lock lock(job.mutex);
  size_t total = 0;
  for (const auto& [offset, bytes] : job.allocations) total += bytes;
  return total;
}
