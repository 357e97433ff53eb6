// Allocates symmetric arrays as PeerMemory, and looks buffers up in them.
#include "cuda/driver/symmetric_arrays.hpp"

#include "cuda/driver/device_array.hpp"
#include "cuda/driver/peer_memory.hpp"

namespace unisono::internal {

struct SymmetricArrays::Array {
  Array(const Steps& steps, const Device& device, size_t size, uint64_t id)
      : memory(steps, device, size), own(memory.of(steps.rank()), size), number(id) {}

  PeerMemory memory;
  ConstBytes own;
  uint64_t number;
};

std::unique_ptr<Allocation> SymmetricArrays::allocate(const Steps& steps, const Device& device,
                                                      size_t bytes) {
  const ScopedCudaContext in_context(device);
  const auto array = std::make_shared<const Array>(steps, device, bytes, made_++);
  std::vector<void*> copies(steps.size());
  for (int rank = 0; rank < steps.size(); ++rank) copies[rank] = array->memory.of(rank);
  const std::scoped_lock lock(mutex_);
  std::erase_if(arrays_, [](const auto& old) { return old.expired(); });
  arrays_.push_back(array);
  return std::make_unique<DeviceArray>(array, std::move(copies));
}

std::optional<SymmetricPlace> SymmetricArrays::find(ConstBuffer buffer) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& known : arrays_) {
    const auto array = known.lock();
    if (!array || !lies_within(buffer, array->own)) continue;
    SymmetricPlace place{array->number, 0, {}};
    place.offset = static_cast<const std::byte*>(buffer.data()) - array->own.data();
    for (int rank = 0; rank < array->memory.ranks(); ++rank)
      place.copies[rank] = array->memory.of(rank) + place.offset;
    return place;
  }
  return std::nullopt;
}

// Only the buffers that peers touch must be symmetric. A reduction reads its peers' inputs, and
// every collective but reduce-scatter writes its peers' outputs.
std::optional<SymmetricBuffers> SymmetricArrays::find(const Call& call) const {
  if (call.in.list || call.out.list || call.count == 0 || call.shape().rooted())
    return std::nullopt;
  const bool reads = call.shape().reduces;
  const bool writes = !call.shape().in.per_rank;
  const SymmetricBuffers found{reads ? find(call.in.whole) : std::nullopt,
                               writes ? find(call.out.whole) : std::nullopt};
  if ((reads && !found.in) || (writes && !found.out)) return std::nullopt;
  return found;
}

}  // namespace unisono::internal
