// A GPU backend's way to put calls on the caller's streams.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include <unisono/transfer.hpp>

#include <unisono/options.hpp>

#include "core/call.hpp"

namespace unisono::internal {

class Allocation;

using Stream = void*;

// What an Executor says about a call. Only a GPU backend reads the stream.
struct When {
  Stream stream;
  Millis timeout;
};

class Streams {
 public:
  // Told once that the stream has passed a call, or never will. Not told if enqueuing throws.
  using Done = std::function<void(std::optional<Error>)>;

  // Collectives come one at a time, checked or refused. They return their algorithm. Transfers come
  // from any thread, checked.
  virtual Algorithm enqueue(const Call& call, Stream stream, Done done) = 0;
  virtual void enqueue(std::span<const Transfer> transfers, When when, Done done) = 0;
  // Tells the Done of each call that its stream has passed, now. A thread does so too, but naps.
  virtual void poll() = 0;
  // Returns once every Done has.
  virtual void drain() = 0;

  // Communicator::allocate_on_device, a collective, and register_memory. `refusal` is as in Call.
  virtual std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) = 0;
  virtual void register_memory(const std::shared_ptr<void>& memory, size_t bytes) = 0;

 protected:
  ~Streams() = default;
};

}  // namespace unisono::internal
