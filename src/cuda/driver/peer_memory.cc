// Allocates each rank's copy of a PeerMemory, and maps it on every rank's GPU.
#include "cuda/driver/peer_memory.hpp"

#include <algorithm>

#include "cuda/driver/virtual_memory.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {

// One rank's allocation and its mapping. All ranks of the owner's process use that one mapping.
struct PeerMemory::Copy {
  Copy(const Device& device, size_t bytes, bool shareable)
      : resources(device),
        handle(create_memory(device, bytes, shareable, resources)),
        data(map_memory(handle, bytes, granularity_of(device), resources)) {}

  Resources resources;
  MemoryHandle handle;
  std::byte* data;
};

PeerMemory::PeerMemory(const Steps& steps, const Device& device, size_t bytes) : imports_(device) {
  const std::vector<Token> processes = steps.gather(process_identity);
  const bool spans_processes = std::ranges::count(processes, processes[0]) != steps.size();
  const size_t unit = std::ranges::max(steps.gather([&] { return granularity_of(device); }));
  bytes = (std::max<size_t>(bytes, 1) + unit - 1) / unit * unit;

  const std::vector<Token> ids = steps.gather([&] {
    const Token id = random_token();
    // Allocate before calling shared_by_id, whose lock would serialise the devices' allocations.
    auto own = copies_.emplace_back(std::make_shared<Copy>(device, bytes, spans_processes));
    shared_by_id<Copy>(id, [&] { return own; });
    allow_access(device, {own->data, bytes});
    clear_now(device, {own->data, bytes});
    return id;
  });

  std::vector<MemoryHandle> imported(steps.size());
  if (spans_processes) {
    const HandleExchange exchange(steps);
    for (int owner = 0; owner < steps.size(); ++owner) {
      const auto is_in_other_process = [&](int rank) {
        return processes[rank] != processes[owner];
      };
      imported[owner] = exchange.share(owner, copies_[0]->handle, is_in_other_process, imports_);
    }
  }

  const auto reach = [&](int rank) {
    if (processes[rank] != process_identity())
      return map_memory(imported[rank], bytes, unit, imports_);
    const auto absent = []() -> std::shared_ptr<Copy> {
      throw Error(Code::peer_lost, "it has given up");
    };
    return copies_.emplace_back(shared_by_id<Copy>(ids[rank], absent))->data;
  };
  steps.together([&] {
    for (int rank = 0; rank < steps.size(); ++rank) {
      const auto cause =
          caught([&] { allow_access(device, {addresses_.emplace_back(reach(rank)), bytes}); });
      if (cause) throw unreachable(rank, cause->what());
    }
  });
}

}  // namespace unisono::internal
