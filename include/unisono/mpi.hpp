// Header-only, so that the library links no MPI and works with any.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include <mpi.h>

#include <unisono/unisono.hpp>

namespace unisono {
namespace internal {

inline void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  throw Error(Code::system,
              std::string("connect_mpi: ") + function + " returned " + std::to_string(status));
}

// A store for the one value that rank 0 sets while connecting: a broadcast, polled so that it waits
// as the options say.
class MpiBroadcast final : public Store {
 public:
  explicit MpiBroadcast(MPI_Comm comm) : comm_(comm) {}

  // MPI cannot cancel a collective, and may yet write to the buffer of one that we gave up on.
  ~MpiBroadcast() override {
    if (done_ != 0 || !started_) delete text_;
  }

  void set(std::string_view /*key*/, std::string_view value,
           std::chrono::milliseconds timeout) override {
    if (!started_) value.copy(text_->data(), text_->size() - 1);
    if (!advance(timeout)) throw Error(Code::timeout, "not all ranks have called connect_mpi");
  }

  std::optional<std::string> get(std::string_view /*key*/,
                                 std::chrono::milliseconds timeout) override {
    return advance(timeout) ? std::optional<std::string>(text_->data()) : std::nullopt;
  }

 private:
  using Text = std::array<char, 512>;

  bool advance(std::chrono::milliseconds timeout) {
    if (!std::exchange(started_, true)) {
      check_mpi(MPI_Ibcast(text_->data(), sizeof(Text), MPI_CHAR, 0, comm_, &request_),
                "MPI_Ibcast");
    }
    const auto end = std::chrono::steady_clock::now() + timeout;
    while (true) {
      check_mpi(MPI_Test(&request_, &done_, MPI_STATUS_IGNORE), "MPI_Test");
      if (done_ != 0 || std::chrono::steady_clock::now() >= end) return done_ != 0;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  MPI_Comm comm_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  Text* text_ = new Text();
  bool started_ = false;
  int done_ = 0;
};

}  // namespace internal

/// Connects the ranks of `comm`, with the same numbers. They must be on one host: others time out.
/// Collective over `comm`, which is used on this thread only, and not afterwards; so it waits,
/// whatever Options::blocking_creation says. Throws as connect() does, `unsupported` for an
/// intercommunicator, and `system` if an MPI call fails.
inline Communicator connect_mpi(MPI_Comm comm, Options options = {}) {
  using internal::check_mpi;
  int started = 0;
  int ended = 0;
  check_mpi(MPI_Initialized(&started), "MPI_Initialized");
  check_mpi(MPI_Finalized(&ended), "MPI_Finalized");
  if (started == 0 || ended != 0 || comm == MPI_COMM_NULL) {
    throw Error(Code::invalid_argument,
                "connect_mpi: pass a valid communicator, between MPI_Init and MPI_Finalize");
  }
  int is_inter = 0;
  int rank = 0;
  int size = 0;
  check_mpi(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) throw Error(Code::unsupported, "connect_mpi: got an intercommunicator");
  check_mpi(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  if (options.async_execution) options.blocking_creation = true;
  return connect(std::make_shared<internal::MpiBroadcast>(comm), rank, size, options);
}

}  // namespace unisono
