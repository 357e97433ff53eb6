// Owns an NCCL communicator. The communicator is non-blocking unless
// Options::blocking_communicators is set or NCCL is too old, because only a non-blocking one can be
// aborted while a call waits for a peer.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>

#include "cuda/backend/device_transport.hpp"
#include "cuda/nccl/library.hpp"

namespace unisono::internal::nccl {

using GroupBody = FunctionRef<void(Comm, CUstream)>;

// The NCCL communicator and its resources. Work that may block for ever runs on threads that can be
// left behind, so those threads share ownership of the Core with the Handle. Thread-safe.
class Core {
 public:
  explicit Core(const Device& on) : device(on), resources(on) {}

  // Runs `body` as the only thread inside this communicator. Throws `aborted` once its release has
  // begun.
  void exclusively(FunctionRef<void()> body);
  // False while NCCL works in the background, or another thread is inside. Throws NCCL's
  // asynchronous error, if any.
  bool is_idle();
  // Makes the calls of `body` as one NCCL group, and returns once they are enqueued on `stream`. If
  // that takes long, calls `waiting` now and then.
  void group(CUstream stream, GroupBody body, FunctionRef<void()> waiting);

  const Device device;
  // Released with the communicator, because freeing can wait for the device.
  Resources resources;
  CUstream side_stream = nullptr;
  // Outlives the communicator, since a call that raced with an abort may be recording the event.
  Resources for_event{device};
  CUevent event = nullptr;

  struct Registration {
    std::weak_ptr<void> user;  // expires when the caller drops the memory
    std::shared_ptr<void> memory;
    void* handle;
    Bytes window = {};  // empty unless it is a window
    uint64_t window_number = 0;
  };

  std::mutex mutex;  // guards the next three members
  Comm comm = nullptr;
  Comm split_result = nullptr;  // NCCL writes a split's result here, after the call returns
  std::list<Registration> registrations;

  std::atomic<bool> released{false};
  // Shared by the communicators that share resources after a split. NCCL gives them one abort flag,
  // so an abort of one ends the others' calls without any error. This flag makes that an error.
  std::shared_ptr<std::atomic<bool>> shared_abort_flag = std::make_shared<std::atomic<bool>>(false);
};

// Thread-safe.
class Handle {
 public:
  // Both are collectives. create() starts a new communicator, and split() is as in DeviceTransport.
  static std::unique_ptr<Handle> create(const GpuRankInfo& info);
  std::unique_ptr<Handle> split(int color, const GpuRankInfo* part);

  explicit Handle(GpuRankInfo info);
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  const GpuRankInfo& info() const { return info_; }
  // A byte of device memory, for a barrier to reduce.
  void* token() const { return token_; }

  // See Core::group().
  void group(CUstream stream, GroupBody body);

  // Deregisters and frees the memory that the caller has dropped.
  void free_unused_memory();

  // A collective. With windows, NCCL has faster kernels, which need the same offsets on all ranks.
  void register_array(const std::shared_ptr<void>& memory, size_t bytes);

  // These four are as in DeviceTransport.
  uint64_t place_of(const Call& call) const;
  void register_memory(const std::shared_ptr<void>& memory, size_t bytes);
  void report_faults();
  void abort();

 private:
  // A collective that runs `work` on another thread, and waits, up to the time-out, until NCCL is
  // idle on all ranks.
  void set_up(std::string_view name, std::function<void(Core&)> work);
  void connect_early();
  void when_idle(FunctionRef<void()> body);
  void release(bool aborts);

  GpuRankInfo info_;
  std::shared_ptr<Core> core_;
  void* token_ = nullptr;
  // Whether some process has several ranks, which one thread may then drive.
  bool shares_processes_ = false;
  bool ready_ = false;
  uint64_t windows_ = 0;
};

// Allocates memory that NCCL can register, with ncclMemAlloc. Before NCCL 2.19, uses cuMemAlloc.
std::shared_ptr<void> allocate_memory(size_t bytes, const Device& device);
// Returns the owner of the allocation if `memory` came from ncclMemAlloc, and otherwise null.
std::shared_ptr<void> allocation_behind(const std::shared_ptr<void>& memory);

// Makes NCCL open every connection that later calls could need. `scratch` is device memory.
void connect_all(Core& core, int rank, int size, Bytes scratch);

}  // namespace unisono::internal::nccl
