// Wrappers for the driver's virtual memory management. Unlike memory shared by an IPC handle, such
// an allocation lives until its last mapping in any process is gone, so each rank may free its own
// at any time.
#pragma once

#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"
#include "net/descriptor_passing.hpp"

namespace unisono::internal {

using MemoryHandle = CUmemGenericAllocationHandle;

// What the size and the address of an allocation on `device` must be a multiple of.
size_t granularity_of(const Device& device);

// With `shareable`, other processes can import the allocation.
MemoryHandle create_memory(const Device& device, size_t bytes, bool shareable, Resources& owner);

// No device can use the result until allow_access().
std::byte* map_memory(MemoryHandle handle, size_t bytes, size_t alignment, Resources& owner);
void allow_access(const Device& device, Bytes mapping);

// Passes handles between the ranks of one host. Constructing it is a collective.
class HandleExchange {
 public:
  explicit HandleExchange(const Steps& steps);

  // A collective. Each rank for which `is_receiver` holds imports the `handle` of rank `root`, and
  // returns the import. The other ranks return 0.
  MemoryHandle share(int root, MemoryHandle handle, FunctionRef<bool(int rank)> is_receiver,
                     Resources& owner) const;

 private:
  const Steps& steps_;
  std::optional<Inbox> inbox_;
  std::vector<JoinToken> inboxes_;
};

}  // namespace unisono::internal
