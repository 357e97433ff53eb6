// The interface through which a GPU backend enqueues calls on the caller's streams.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include <unisono/options.hpp>
#include <unisono/transfer.hpp>

#include "core/call.hpp"
#include "core/function_ref.hpp"

namespace unisono::internal {

class Allocation;

using Stream = void*;

// The stream and time-out that an Executor gives a call. Only a GPU backend reads the stream.
struct When {
  Stream stream;
  Millis timeout;
};

// Stands for an op that a program has made in the vendor's library.
inline constexpr Op kVendorsOp = static_cast<Op>(0xff);

// Checked calls that are enqueued together.
struct StreamCalls {
  std::string_view name() const {
    return collectives.empty() ? name_batch(transfers) : collectives.back().shape().name;
  }

  std::span<const Call> collectives;
  std::span<const Transfer> transfers;
};

class Streams {
 public:
  // Called once, when the call has finished on its stream or never will. Not called if enqueue()
  // throws.
  using Done = std::function<void(std::optional<Error>)>;

  // Collectives are enqueued one at a time, and have passed the Checker or carry a `refusal`.
  // Transfers have passed the Checker, and may be enqueued from any thread.
  virtual void enqueue(const Call& call, Stream stream, Done done) = 0;
  virtual void enqueue(std::span<const Transfer> transfers, When when, Done done) = 0;
  // These two implement <unisono/cuda_vendor.hpp>.
  virtual void supervise(const StreamCalls& calls, When when, FunctionRef<void()> enqueue,
                         Done done) = 0;
  virtual bool suits_kernels(const Call& call) const = 0;
  // Runs the Done callback of each finished call now. A background thread does the same, but sleeps
  // between its polls.
  virtual void poll() = 0;
  // Waits until every Done callback has returned.
  virtual void drain() = 0;

  // These implement Communicator::allocate_on_device, which is a collective, and
  // Communicator::register_memory. For `refusal`, see Call::refusal.
  virtual std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) = 0;
  virtual void register_memory(const std::shared_ptr<void>& memory, size_t bytes) = 0;

 protected:
  ~Streams() = default;
};

}  // namespace unisono::internal
