// The symmetric arrays that one rank has mapped.
//
// Each process maps an array at a different virtual address, so ranks exchange symmetric addresses
// instead of pointers. In the symmetric address space, arrays lie end to end in the order of
// allocation, and no address is ever reused.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "core/call.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

// The memory of one symmetric array: a page that holds the holders() count, and then the copy of
// each rank of this host.
class Region {
 public:
  // Throws `out_of_memory` if the copies exceed the machine's RAM and swap.
  static size_t bytes_needed(size_t copy_bytes, int ranks);

  Region(const Fd& memory, size_t copy_bytes, int ranks, uint64_t address);

  Bytes copy_of(int rank) const {
    return {mapping_.data() + ((rank * stride_) + page_), copy_bytes_};
  }
  Bytes whole() const { return {mapping_.data(), mapping_.bytes()}; }

  // The symmetric address of the region's first byte.
  uint64_t address() const { return address_; }

  // How many ranks have not destroyed their array.
  std::atomic<uint32_t>& holders() const {
    return *reinterpret_cast<std::atomic<uint32_t>*>(mapping_.data());
  }

  // Allocates the pages of `rank`'s copy now, so that they lie near the calling thread's core.
  // Throws `out_of_memory` if they do not fit, while `ranks` ranks do the same.
  void populate(int rank, int ranks) const;
  // Frees the pages of `rank`'s copy.
  void discard(int rank) const;

  // What make_private() needs. It is mapped ahead, so that no array holds a descriptor.
  struct Spare {
    int rank;
    Mapping own;     // copy-on-write
    Mapping shared;  // by which the shared pages can still be freed
  };
  Spare spare_for(const Fd& memory, int rank) const;
  // Gives this process pages of its own for a rank's copy, with the same contents.
  void make_private(Spare& spare) const;

 private:
  size_t page_;
  size_t copy_bytes_;
  size_t stride_;
  uint64_t address_;
  Mapping mapping_;
};

// Only the thread that is running a collective may use a Heap, except that any thread may call
// locate() and make_private().
class Heap {
 public:
  // The first symmetric address past every array so far.
  uint64_t next_address() const { return next_address_; }

  // Returns this rank's reference to the region, which may outlive the Heap. Once that is dropped,
  // reclaim() considers the region. It needs a `spare` if other processes map it.
  std::shared_ptr<Region> add(const std::shared_ptr<Region>& region,
                              std::optional<Region::Spare> spare);

  // After a failure: puts this rank's copies out of other processes' reach. A rank that was stopped
  // in the middle of a call may wake at any time, and go on writing.
  void make_private();
  bool has_been_made_private() const { return is_private_; }

  // Unmaps the arrays that every rank has destroyed. An array stays mapped while any rank holds it,
  // because that rank may still pass it to a collective.
  void reclaim();

  // Whether all buffers of `call` are symmetric.
  bool covers(const Call& call) const { return !by_pointer_.empty() && covers_slowly(call); }

  // Convert between pointers and symmetric addresses, for buffers that covers() has accepted.
  uint64_t address_of(const void* pointer) const;
  std::byte* pointer_to(uint64_t address) const;

  // Translates `own`, a range in the copy of local rank `rank`, to the same range in the copy of
  // local rank `peer`. Throws `invalid_argument`, with `role` as the buffer's name, if `own` is no
  // such range.
  std::byte* locate(const char* role, ConstBuffer own, int rank, int peer) const;

 private:
  bool covers_slowly(const Call& call) const;
  const Region* region_at(const void* pointer) const;

  // The addresses of the regions that this rank has dropped, and that are still mapped.
  struct Dropped {
    std::mutex mutex;
    std::list<uint64_t> addresses;
  };

  mutable std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Region>> by_address_;
  std::map<uintptr_t, const Region*> by_pointer_;
  std::map<uint64_t, Region::Spare> spares_;
  std::atomic<bool> is_private_{false};
  std::shared_ptr<Dropped> dropped_ = std::make_shared<Dropped>();
  uint64_t next_address_ = 0;
};

}  // namespace unisono::internal
