// Models what makes an NCCL call wait on the host for its peers' calls: lazy connections, and
// registered memory.
#include <map>
#include <mutex>
#include <utility>

#include "double.hpp"

using namespace nccl_double;

namespace {

enum Algorithm : unsigned { kRing = 1, kTree = 2, kSwitch = 4 };

std::mutex allocations_mutex;
auto& allocations = *new std::map<const void*, int>();  // how many registrations each has
std::atomic<int> registered_calls{0};
std::atomic<int> live_windows{0};

// The real NCCL chooses by a model of the machine. This imitation keeps what matters: the choice
// depends on the collective, the op and the size, and the smallest calls do not use all algorithms.
Algorithm choose(const Operation& operation) {
  if (operation.kind == Kind::broadcast || operation.kind == Kind::reduce) return kRing;
  const size_t bytes = std::max(operation.in.size(), operation.out.size());
  if (bytes > 400 << 10 && operation.op != unisono::Op::prod) return kSwitch;
  return operation.kind == Kind::all_reduce && bytes > 2 << 10 && bytes < 64 << 10 ? kTree : kRing;
}

bool is_registered(const ncclComm& comm, std::span<const std::byte> buffer) {
  return std::ranges::any_of(comm.registered, [&](std::span<const std::byte> range) {
    return buffer.data() >= range.data() &&
           buffer.data() + buffer.size() <= range.data() + range.size();
  });
}

void count_registration(const void* memory, int change) {
  const std::scoped_lock lock(allocations_mutex);
  require(allocations.contains(memory), "registering other memory than ncclMemAlloc's is unsafe");
  allocations[memory] += change;
}

}  // namespace

std::function<bool()> nccl_double::connect(ncclComm& comm, std::span<const Operation> operations) {
  Shared& shared = comm.area->shared();
  const int own = comm.rank;
  for (const Operation& operation : operations) {
    if (operation.kind == Kind::send) {
      shared.targets[own] |= 1U << operation.peer;
    } else if (operation.kind == Kind::receive) {
      shared.sources[own] |= 1U << operation.peer;
    } else {
      shared.algorithms[own] |= choose(operation);
      if (!is_registered(comm, operation.in) || !is_registered(comm, operation.out)) continue;
      ++shared.registered_calls[own];
      ++registered_calls;
    }
  }
  return [&shared, own, size = comm.size] {
    const auto has = [](unsigned bits, int rank) { return ((bits >> rank) & 1) != 0; };
    for (int peer = 0; peer < size; ++peer) {
      if ((shared.algorithms[own] & ~shared.algorithms[peer]) != 0 ||
          shared.registered_calls[peer] < shared.registered_calls[own] ||
          (has(shared.targets[own], peer) && !has(shared.sources[peer], own)) ||
          (has(shared.sources[own], peer) && !has(shared.targets[peer], own))) {
        return false;
      }
    }
    return true;
  };
}

void nccl_double::forget_registrations(ncclComm& comm) {
  for (const auto range : comm.registered) count_registration(range.data(), -1);
  comm.registered.clear();
  live_windows -= std::exchange(comm.windows, 0);
}

ncclResult_t ncclMemAlloc(void** ptr, size_t size) {
  CUdeviceptr address = 0;
  if (cuMemAlloc(&address, size) != CUDA_SUCCESS) return fail(ncclUnhandledCudaError, "no memory");
  const std::scoped_lock lock(allocations_mutex);
  return allocations[*ptr = reinterpret_cast<void*>(address)] = 0, ncclSuccess;
}

ncclResult_t ncclMemFree(void* ptr) {
  const std::scoped_lock lock(allocations_mutex);
  const auto allocation = allocations.extract(ptr);
  require(allocation && allocation.mapped() == 0, "this memory is registered, or is not NCCL's");
  return cuMemFree(reinterpret_cast<CUdeviceptr>(ptr)) == CUDA_SUCCESS ? ncclSuccess
                                                                       : ncclUnhandledCudaError;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  const CallGuard guard(*comm);
  require(!comm->pending, "a registration races with a call in progress");
  count_registration(buff, 1);
  return *handle = &comm->registered.emplace_back(static_cast<std::byte*>(buff), size), ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  const CallGuard guard(*comm);
  const auto range =
      std::ranges::find_if(comm->registered, [&](auto& one) { return &one == handle; });
  if (range == comm->registered.end()) return fail(ncclInvalidUsage, "no such registration");
  count_registration(range->data(), -1);
  return comm->registered.erase(range), ncclSuccess;
}

// A collective. The window is written only as it ends.
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t /*size*/, ncclWindow_t* win,
                                    int winFlags) {
  require(!simulator::has_defect("nccl_2_26"), "windows came with 2.27");
  return call(comm, [&] {
    if (const ncclResult_t result = check_ready(*comm)) return result;
    require(winFlags == NCCL_WIN_COLL_SYMMETRIC, "only a symmetric window speeds up collectives");
    count_registration(buff, 0);
    *win = nullptr;
    comm->pending = meet(*comm, 0, 0, [=](std::span<const Entry> /*entries*/) {
      ++comm->windows, ++live_windows;
      return *win = static_cast<ncclWindow_t>(buff), ncclSuccess;
    });
    return ncclSuccess;
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
  const CallGuard guard(*comm);
  if (win != nullptr) --comm->windows, --live_windows;
  return ncclSuccess;
}

int nccl_double_live_windows() { return live_windows; }
int nccl_double_registered_calls() { return registered_calls; }

int nccl_double_live_allocations() {
  const std::scoped_lock lock(allocations_mutex);
  return static_cast<int>(allocations.size());
}
