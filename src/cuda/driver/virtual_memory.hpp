// The driver's virtual memory calls. Unlike memory shared by an IPC handle, an allocation made here
// lives until its last mapping in any process is gone, so each rank may let go when it likes.
#pragma once

#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"
#include "net/descriptor_passing.hpp"

namespace unisono::internal {

using MemoryHandle = CUmemGenericAllocationHandle;

// What the size and the address of an allocation on `device` must be a multiple of.
size_t granularity_of(const Device& device);

// `shareable` lets other processes import it.
MemoryHandle create_memory(const Device& device, size_t bytes, bool shareable, Resources& owner);

// No device can use the result until allow_access().
std::byte* map_memory(MemoryHandle handle, size_t bytes, size_t alignment, Resources& owner);
void allow_access(const Device& device, Bytes mapping);

// Passes handles between the ranks of one host. Constructing it is a collective.
class HandleExchange {
 public:
  explicit HandleExchange(const Steps& steps);

  // A collective. Each rank that `is_receiver` gets the handle of `root`, and the others get 0.
  MemoryHandle share(int root, MemoryHandle handle, FunctionRef<bool(int rank)> is_receiver,
                     Resources& owner) const;

 private:
  const Steps& steps_;
  std::optional<Inbox> inbox_;
  std::vector<JoinToken> inboxes_;
};

}  // namespace unisono::internal
