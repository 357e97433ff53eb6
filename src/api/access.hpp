// Gives the library's own code access to the private members of public types.
#pragma once

#include <unisono/collectives.hpp>

#include "api/engine.hpp"

namespace unisono::internal {

struct Access {
  static bool is_async(const Executor& executor, const Options& options) {
    return executor.async_ || options.async_execution;
  }

  // Whether a call blocks, runs on the host and has neither a label nor a shape.
  static bool is_plain(const Executor& executor, const Options& options) {
    return !is_async(executor, options) && !executor.on_stream_ && executor.label_.empty() &&
           executor.dimensions_.size() < 2;
  }
  static bool has_stream(const Executor& executor) { return executor.on_stream_; }
  static Stream stream(const Executor& executor) { return executor.stream_; }
  static Executor with_stream(Executor executor, Stream stream) {
    executor.on_stream_ = true;
    executor.stream_ = stream;
    return executor;
  }
  static std::string_view label(const Executor& executor) { return executor.label_; }
  static auto dimensions(const Executor& executor) { return executor.dimensions_; }
  static bool is_standing(const Executor& executor) { return executor.timeout_ == no_timeout; }
  static Millis timeout(const Executor& executor, const Options& options) {
    return executor.timeout_.value_or(options.timeout);
  }

  // Takes over the one count of a new request.
  static Future future(Request* request, int source = -1) {
    Future future;
    future.request_ = request;
    future.source_ = source;
    return future;
  }

  // Returns an empty Communicator if `backend` is null.
  static Communicator communicator(std::unique_ptr<Backend> backend, const Options& options) {
    Communicator communicator;
    if (backend) communicator.engine_ = std::make_unique<Engine>(std::move(backend), options);
    return communicator;
  }

  static SymmetricBuffer symmetric(std::unique_ptr<Allocation> allocation, Buffer own) {
    SymmetricBuffer buffer;
    buffer.allocation_ = std::move(allocation);
    buffer.own_ = own;
    return buffer;
  }

  static Engine& engine(const Communicator& communicator) { return communicator.engine(); }
  static auto& state(const Collectives& collectives) { return collectives.state_; }
};

}  // namespace unisono::internal
