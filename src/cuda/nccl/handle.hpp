// Owns an NCCL communicator. It is a non-blocking one unless Options::blocking_communicators is
// set: only those can be given up while a call waits for a peer.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "cuda/backend/device_transport.hpp"
#include "cuda/nccl/library.hpp"

namespace unisono::internal::nccl {

using GroupBody = FunctionRef<void(Comm, CUstream)>;

// The communicator itself. Work that may block for ever runs on threads that can be left behind,
// and those share this. Thread-safe.
class Core {
 public:
  explicit Core(const Device& on) : device(on), resources(on) {}

  // Runs `body` as the only thread inside NCCL. Throws `aborted` once it is being released.
  void exclusively(FunctionRef<void()> body);
  // False while NCCL works in the background, or a thread is inside. Throws its error.
  bool is_idle();
  // Makes the calls of `body` as one group, and returns once they are ordered on `stream`. It calls
  // `waiting` now and then if that takes long.
  void group(CUstream stream, GroupBody body, FunctionRef<void()> waiting);

  const Device device;
  Resources resources;  // freeing can wait for the device, so they go with the communicator
  CUstream side_stream = nullptr;
  CUevent event = nullptr;

  struct Registration {
    std::weak_ptr<void> user;  // expires when the caller has let go of the memory
    std::shared_ptr<void> memory;
    void* handle;
  };

  std::mutex mutex;  // for these three
  Comm comm = nullptr;
  Comm unfinished_part = nullptr;  // NCCL writes a split's result late
  std::vector<Registration> registrations;

  std::atomic<bool> released{false};
  // Communicators that share resources share NCCL's abort flag, and then end calls with no error.
  std::shared_ptr<std::atomic<bool>> family_aborted = std::make_shared<std::atomic<bool>>(false);
};

// Thread-safe.
class Handle {
 public:
  // Collectives: a new group, and DeviceTransport::split.
  static std::unique_ptr<Handle> create(const GpuContext& context);
  std::unique_ptr<Handle> split(int color, const GpuContext* part);

  explicit Handle(GpuContext context);
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  const GpuContext& context() const { return context_; }
  // A byte of device memory, for a barrier to reduce.
  void* token() const { return token_; }

  // As in Core.
  void group(CUstream stream, GroupBody body);

  // Deregisters and frees what the caller has let go of.
  void free_unused_memory();

  // As in DeviceTransport.
  void register_memory(const std::shared_ptr<void>& memory, size_t bytes);
  void report_faults();
  void abort();

 private:
  // A collective that runs `work` under the deadline, and waits until NCCL is idle.
  void set_up(std::string_view name, std::function<void(Core&)> work);
  void connect_if_shared();
  void when_idle(FunctionRef<void()> body);
  void release(bool aborts);

  GpuContext context_;
  std::shared_ptr<Core> core_;
  void* token_ = nullptr;
  bool shares_processes_ = false;  // some process has several ranks, which one thread may drive
  bool ready_ = false;
};

// From ncclMemAlloc, which makes memory that NCCL can register.
std::shared_ptr<void> allocate_memory(size_t bytes, const Device& device);
// The allocation behind a result of that, or null for any other memory.
std::shared_ptr<void> allocation_behind(const std::shared_ptr<void>& memory);

// Makes NCCL open every connection that later calls could need. `scratch` is device memory.
void connect_all(Core& core, int rank, int size, Bytes scratch);

}  // namespace unisono::internal::nccl
