// The structs behind the C handles, and the helpers that turn C++ exceptions into status codes.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include <unisono/unisono.h>
#include <unisono/unisono.hpp>

#include "api/access.hpp"
#include "core/errors.hpp"

// clang-format off
struct unisono_comm { unisono::Communicator value; };
struct unisono_options { unisono::Options value; };
struct unisono_executor { std::optional<std::chrono::milliseconds> timeout = {}; std::optional<void*> stream = {}; std::string label = {}; std::vector<int64_t> dimensions = {}; };
struct unisono_future { unisono::Future value; };
struct unisono_store { std::shared_ptr<unisono::Store> value; };
struct unisono_store_server { unisono::TcpStoreServer value; };
struct unisono_value { std::optional<std::string> value; };
struct unisono_array { unisono::SymmetricBuffer value; };
// clang-format on

namespace unisono::internal {

// Stores `error` for unisono_last_error() on this thread, and returns its status code.
unisono_status record(const Error& error) noexcept;

// Like record(), for the exception being handled.
unisono_status record_current_error() noexcept;

template <class Body>
unisono_status guarded(const Body& body) noexcept {
  try {
    body();
    return UNISONO_OK;
  } catch (...) {
    return record_current_error();
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) reject("the argument '{}' is NULL", name);
  return pointer;
}

// Sets `*result` to a new handle that owns what `make` returns.
template <class Handle, class Make>
unisono_status create(Handle** result, const char* name, const Make& make) {
  return guarded([&] {
    required(result, name);
    *result = new Handle{make()};
  });
}

template <class Comm>
auto& comm_of(Comm* comm) {
  return required(comm, "comm")->value;
}

template <class Void>
BasicBuffer<Void> block(Void* data, size_t count, unisono_dtype dtype) {
  return {data, count, static_cast<DType>(dtype)};
}

inline Executor executor_of(const unisono_executor* executor, Executor base = {}) {
  if (executor == nullptr) return base;
  if (executor->stream) base = Access::with_stream(base, *executor->stream);
  base = base.with_label(executor->label).with_shape(executor->dimensions);
  return executor->timeout ? base.with_timeout(*executor->timeout) : base;
}

}  // namespace unisono::internal
