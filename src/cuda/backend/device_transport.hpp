// DeviceTransport, the interface to what moves a GPU backend's data: our kernels, NCCL or NVSHMEM.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"

namespace unisono::internal {

class Watchdog;

// What one rank of a GPU group is set up with. `control` is the control plane: a host backend over
// the same ranks, for set-up and for reporting failures. It must outlive every transport that is
// given this struct.
struct GpuRankInfo {
  Backend& control;
  Options options;
  Device device;

  Steps steps() const { return {control, options.timeout}; }
};

class DeviceTransport {
 public:
  DeviceTransport() = default;
  DeviceTransport(const DeviceTransport&) = delete;
  DeviceTransport& operator=(const DeviceTransport&) = delete;
  virtual ~DeviceTransport() = default;

  // Both overloads only enqueue. They are called one at a time, with the device's CUDA context
  // current.
  virtual Algorithm run(const Call& call, CUstream stream) = 0;
  virtual void run(std::span<const Transfer> transfers, CUstream stream) = 0;

  // A collective of the parent group. `part` describes this rank in its new group, and
  // `part->control` gives its rank there. A rank that joins no group passes null and gets null.
  virtual std::unique_ptr<DeviceTransport> split(int color, const GpuRankInfo* part) = 0;

  // Implements Communicator::allocate_on_device. A collective; the ranks have agreed on `bytes`.
  virtual std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) = 0;
  // Implements Communicator::register_memory. It may be called from any thread.
  virtual void register_memory(const std::shared_ptr<void>& /*memory*/, size_t /*bytes*/) {}

  // Whether our kernels would run a call.
  virtual bool suits_kernels(const Call& /*call*/) const { return false; }
  // A hash of where a call's buffers lie, if that must be the same on all ranks.
  virtual uint64_t place_of(const Call& /*call*/) const { return 0; }
  // What its work in a graph uses, unless the vendor's library sees to that.
  virtual std::shared_ptr<void> memory() const { return nullptr; }

  // Returns the transport's one-sided calls, or null if it has none.
  virtual std::unique_ptr<OneSided> open_window(Watchdog& /*watchdog*/) { return nullptr; }

  // Fails the group if the device has crashed. Thread-safe.
  virtual void check_device() {}

  // The methods from here on are thread-safe, and wait neither for a peer nor for the driver.
  //
  // If something has gone wrong on the device, fails the group, or throws this rank's cause.
  virtual void report_faults() = 0;
  // Tells work on the device which ranks will never come.
  virtual void note_gone(std::span<const int> /*ranks*/) {}
  // Ends the work on the device, as far as that can be done. Called once.
  virtual void abort() = 0;
  virtual std::string describe() const = 0;
};

// Allocates a zeroed array on every rank, without peer access: each rank can address only its own
// copy, which `allocate` returns. A collective.
std::unique_ptr<Allocation> allocate_without_peer_access(
    const Steps& steps, const Device& device, size_t bytes,
    FunctionRef<std::shared_ptr<void>(size_t)> allocate);

// Each of these starts a transport, and is a collective on `info.control`.
std::unique_ptr<DeviceTransport> start_kernel_transport(const GpuRankInfo& info);
std::unique_ptr<DeviceTransport> start_nccl_transport(const GpuRankInfo& info);
std::unique_ptr<DeviceTransport> start_nvshmem_transport(const GpuRankInfo& info);

}  // namespace unisono::internal
