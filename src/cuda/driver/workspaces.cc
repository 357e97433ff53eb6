#include "cuda/driver/workspaces.hpp"

#include <algorithm>

#include "base/shared_by_id.hpp"

namespace unisono::internal {

// After a failure, a peer's kernel may still write to it. So threads own it together.
struct Workspaces::Block {
  Block(const Device& on, size_t bytes) : device(on), resources(on) {
    UNISONO_CUDA(cuMemAlloc, &address, bytes);
    resources.release_with(driver().cuMemFree, address);
  }

  Device device;
  Resources resources;
  CUdeviceptr address = 0;
};

struct Workspaces::Card {
  Token id;
  CUipcMemHandle handle;
};

Workspaces::Workspaces(const Steps& steps, const Device& device, size_t bytes, CUstream stream)
    : device_(device), imports_(device) {
  const std::vector<Token> processes = steps.gather(process_identity);
  const auto is_near = [](const Token& process) { return process == process_identity(); };

  const std::vector<Card> cards = steps.gather([&] {
    Card card{random_token(), {}};
    const auto& own = blocks_.emplace_back(
        shared_by_id<Block>(card.id, [&] { return std::make_shared<Block>(device, bytes); }));
    UNISONO_CUDA(cuMemsetD8Async, own->address, 0, bytes, stream);
    UNISONO_CUDA(cuStreamSynchronize, stream);
    if (std::ranges::all_of(processes, is_near)) return card;
    UNISONO_CUDA(cuIpcGetMemHandle, &card.handle, own->address);
    // Freeing it is undefined while another process has it open, and we wait for no other process.
    own->resources.keep_for_good();
    return card;
  });

  steps.together([&] {
    for (int rank = 0; rank < steps.size(); ++rank) {
      const auto cause = caught([&] {
        addresses_.push_back(is_near(processes[rank]) ? reach_thread(cards[rank])
                                                      : reach_process(cards[rank]));
      });
      if (cause) {
        throw Error(Code::unsupported,
                    fmt::format("its GPU cannot reach that of rank {}: {}", rank, cause->what()));
      }
    }
  });
}

CUdeviceptr Workspaces::reach_thread(const Card& card) {
  const Block& block =
      *blocks_.emplace_back(shared_by_id<Block>(card.id, []() -> std::shared_ptr<Block> {
        throw Error(Code::peer_lost, "it has given up");
      }));
  if (block.device.handle == device_.handle) return block.address;
  int possible = 0;
  UNISONO_CUDA(cuDeviceCanAccessPeer, &possible, device_.handle, block.device.handle);
  if (possible == 0) throw Error(Code::unsupported, "there is no peer access");
  // It stays enabled, since others in the process may rely on it.
  const CUresult enabled = driver().cuCtxEnablePeerAccess(block.device.context, 0);
  if (enabled != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    check_cuda(enabled, "cuCtxEnablePeerAccess");
  return block.address;
}

CUdeviceptr Workspaces::reach_process(const Card& card) {
  CUdeviceptr address = 0;
  UNISONO_CUDA(cuIpcOpenMemHandle, &address, card.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  imports_.release_with(driver().cuIpcCloseMemHandle, address);
  return address;
}

}  // namespace unisono::internal
