// The symmetric arrays that one rank has mapped.
//
// Each process maps an array where it likes, so ranks name a place by a symmetric address instead:
// arrays are laid end to end, in the order allocated, in a space that is never reused.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/call.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

// All ranks' copies of one array, after a page that counts its holders.
class Region {
 public:
  // Throws `out_of_memory` if the machine could never hold it.
  static size_t bytes_needed(size_t copy_bytes, int ranks);

  Region(const Fd& memory, size_t copy_bytes, int ranks, uint64_t address);

  int ranks() const { return ranks_; }
  Bytes copy_of(int rank) const {
    return {mapping_.data() + ((rank * stride_) + page_), copy_bytes_};
  }
  Bytes whole() const { return {mapping_.data(), mapping_.bytes()}; }

  // The symmetric address of its first byte.
  uint64_t address() const { return address_; }

  // How many ranks have not destroyed their array.
  std::atomic<uint32_t>& holders() const {
    return *reinterpret_cast<std::atomic<uint32_t>*>(mapping_.data());
  }

  // Gives the copy its pages now, near the calling thread's core.
  void populate(int rank) const;

 private:
  size_t page_;
  size_t copy_bytes_;
  size_t stride_;
  int ranks_;
  uint64_t address_;
  Mapping mapping_;
};

// Only `locate` may be called while another thread has the turn for collectives.
class Heap {
 public:
  // Past every array so far.
  uint64_t next_address() const { return next_address_; }

  void add(const std::shared_ptr<Region>& region);

  // Unmaps the arrays that nobody holds. Until then, a peer may pass one to a collective.
  void reclaim();

  // Whether all buffers of `call` are symmetric.
  bool covers(const Call& call) const { return !by_pointer_.empty() && covers_slowly(call); }

  // These two are for places that covers() has approved.
  uint64_t address_of(const void* pointer) const;
  std::byte* pointer_to(uint64_t address) const;

  // Where `own`, a range of the copy of `rank`, lies in the copy of `peer`. Throws
  // `invalid_argument`, calling it `role`.
  std::byte* locate(const char* role, ConstBuffer own, int rank, int peer) const;

 private:
  bool covers_slowly(const Call& call) const;
  const Region* region_at(const void* pointer) const;

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Region>> by_address_;
  std::vector<std::pair<uintptr_t, const Region*>> by_pointer_;
  uint64_t next_address_ = 0;
};

}  // namespace unisono::internal
