// What moves a GPU backend's data: our kernels, NCCL or NVSHMEM.
#pragma once

#include <memory>
#include <optional>

#include "core/backend.hpp"
#include "core/steps.hpp"
#include "cuda/driver/driver.hpp"

namespace unisono::internal {

class Watchdog;

// One rank of one group. `control` outlives the transport that is given it.
struct GpuContext {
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

  // These two only enqueue. They are called one at a time, in the device's context.
  virtual Algorithm run(const Call& call, CUstream stream) = 0;
  virtual void run(std::span<const Transfer> transfers, CUstream stream) = 0;

  // A collective of the parent. `part` is null on a rank that joins no group, and so is the result.
  // The ranks of one `color` take their places from `part->control`.
  virtual std::unique_ptr<DeviceTransport> split(int color, const GpuContext* part) = 0;

  // A collective whose ranks agree on `bytes`: Communicator::allocate_on_device.
  virtual std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) = 0;
  // Communicator::register_memory. It may be called from any thread.
  virtual void register_memory(const std::shared_ptr<void>& /*memory*/, size_t /*bytes*/) {}

  // Null if it has no one-sided calls.
  virtual std::unique_ptr<OneSided> open_window(Watchdog& /*watch*/) { return nullptr; }

  // The rest are thread-safe, and wait for no peer.
  // Fails the control plane if something has gone wrong on the device.
  virtual void report_faults() = 0;
  // Ends the work on the device, as far as that can be done. Called once.
  virtual void abort() = 0;
  virtual std::string describe() const = 0;
};

// An array whose copies only their own ranks can address. `allocate` gives this rank's.
std::unique_ptr<Allocation> allocate_apart(const Steps& steps, const Device& device, size_t bytes,
                                           FunctionRef<std::shared_ptr<void>(size_t)> allocate);

// Collectives on the context's control plane.
std::unique_ptr<DeviceTransport> start_kernel_transport(const GpuContext& context);
std::unique_ptr<DeviceTransport> start_nccl_transport(const GpuContext& context);
std::unique_ptr<DeviceTransport> start_nvshmem_transport(const GpuContext& context);

}  // namespace unisono::internal
