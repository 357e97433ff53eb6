// Header-only, so that the library links no MPI and works with any.
#pragma once

#include <chrono>
#include <string>
#include <thread>

#include <mpi.h>

#include <unisono/unisono.hpp>

namespace unisono {

/// Connects the ranks of `comm`, with the same numbers. Collective over `comm`, which is not used
/// afterwards. Throws as connect() does, `unsupported` for an intercommunicator, and `system` if an
/// MPI call fails.
inline Communicator connect_mpi(MPI_Comm comm, const Options& options = {}) {
  const auto check = [](int status, const char* function) {
    if (status != MPI_SUCCESS) {
      throw Error(Code::system,
                  std::string("connect_mpi: ") + function + " returned " + std::to_string(status));
    }
  };
  int started = 0;
  int ended = 0;
  check(MPI_Initialized(&started), "MPI_Initialized");
  check(MPI_Finalized(&ended), "MPI_Finalized");
  if (started == 0 || ended != 0 || comm == MPI_COMM_NULL) {
    throw Error(Code::invalid_argument,
                "connect_mpi: pass a valid communicator, between MPI_Init and MPI_Finalize");
  }
  int is_inter = 0;
  int rank = 0;
  int size = 0;
  check(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) throw Error(Code::unsupported, "connect_mpi: got an intercommunicator");
  check(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  check(MPI_Comm_size(comm, &size), "MPI_Comm_size");

  // MPI cannot cancel a collective. If we give up on this one, MPI may still write to its buffer,
  // which is therefore freed only on success.
  auto* const shared = new CliqueId(rank == 0 ? CliqueId::create() : CliqueId());
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Ibcast(shared, sizeof(CliqueId), MPI_BYTE, 0, comm, &request), "MPI_Ibcast");
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0;; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    if (done != 0) break;
    if (options.interrupted && options.interrupted()) {
      throw Error(Code::aborted, "connect_mpi: interrupted", {rank});
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (options.timeout.count() > 0 &&
        std::chrono::duration_cast<std::chrono::milliseconds>(waited) >= options.timeout) {
      throw Error(Code::timeout, "connect_mpi: the broadcast from rank 0 did not end in time", {0});
    }
  }
  const CliqueId id = *shared;
  delete shared;
  return connect(id, rank, size, options);
}

}  // namespace unisono
