// A stand-in for libnccl.so.2, on the simulated driver. It returns the errors that NCCL returns,
// and ends the process with a message where NCCL's behaviour is undefined.
//
// A non-blocking call completes inside ncclCommGetAsyncError, and never at the first poll. So a
// caller that does not poll is caught every time. As in NCCL, a call is not enqueued until its
// peers have made theirs if it is the first of its algorithm or pair, or if it has registered
// buffers. SIMULATOR_DEFECT may also hold:
//
//   nccl_init      this rank's init or split ends in ncclSystemError, and its peers wait for ever
//   nccl_internal  the same, with ncclInternalError
//   nccl_cuda      the same, with ncclUnhandledCudaError
//   nccl_no_id     ncclGetUniqueId finds no network interface
//   nccl_async     a communicator that is ready reports ncclRemoteError
//   nccl_old       the version is 2.10.3
//   nccl_2_26      the version is 2.26.6, whose non-blocking mode is unsafe
//   nccl_careless  ranks whose ops or types differ get garbage, and do not hang
//   nccl_in_order  sums are added up rank by rank, and rounded each time, as in a ring
//   nccl_slow_end  ncclCommDestroy takes two seconds
#pragma once

#include "../simulator/driver.hpp"

#pragma GCC visibility push(default)
#include <nccl.h>

// The values in the latest configuration that this process passed, or NCCL_CONFIG_UNDEF_INT if
// unset.
extern "C" void nccl_double_last_config(int* max_ctas, int* split_share);
// How many of this process's communicators are neither destroyed nor aborted.
extern "C" int nccl_double_live_communicators();
// How many threads NCCL would have started for this process's calls.
extern "C" int nccl_double_threads();
// How many of this process's calls had registered buffers, and how many results of ncclMemAlloc are
// not freed.
extern "C" int nccl_double_registered_calls();
extern "C" int nccl_double_live_windows();
extern "C" int nccl_double_live_allocations();
#pragma GCC visibility pop

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <list>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include <unisono/types.hpp>

#include "area.hpp"

namespace nccl_double {

enum class Kind { all_reduce, reduce, reduce_scatter, all_gather, broadcast, send, receive };

struct Operation {
  Kind kind;
  std::span<const std::byte> in;  // empty where this rank's argument does not matter
  std::span<std::byte> out;       // likewise
  size_t bytes;                   // the count passed, in bytes
  unisono::DType dtype;
  unisono::Op op;
  int peer;          // or root
  float factor = 1;  // for each input
};

}  // namespace nccl_double

// Never freed, so that queued work may point to it and a late use is recognised.
struct ncclComm {
  CUcontext context = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  int rank = 0;
  int size = 0;
  std::shared_ptr<nccl_double::Area> area;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>();

  // This group of members is for the one thread that is inside a call on the communicator.
  std::atomic<bool> entered{false};
  std::mutex inside;  // held by that thread, or by one that only asks for the state
  bool ended = false;
  bool finalized = false;
  unsigned rounds = 0;
  ncclResult_t state = ncclSuccess;
  std::function<ncclResult_t()> pending;  // polls the call in progress; ncclInProgress until done
  bool polled = false;
  std::thread::id grouped_by;
  std::vector<nccl_double::Operation> grouped;
  std::vector<CUstream> grouped_streams;
  std::vector<float> factors;  // of the ops from ncclRedOpCreatePreMulSum
  int windows = 0;
  std::list<std::span<const std::byte>> registered;

  // Shared with the streams' threads. Work outside graphs runs in the order issued, whatever its
  // stream.
  std::atomic<bool> running{false};
  std::atomic<bool> destroyed{false};
  std::atomic<uint64_t> issued{0};
  std::atomic<uint64_t> finished{0};
};

namespace nccl_double {

inline void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "NCCL double: %s\n", otherwise);
  std::abort();
}

// Sleeps a little longer each time.
struct Pause {
  void operator()() {
    std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
    microseconds = std::min(microseconds * 2, 1000);
  }

  int microseconds = 20;
};

// Held for the length of a call. Aborts if another thread is inside the communicator, or if the
// communicator has ended.
class CallGuard {
 public:
  explicit CallGuard(ncclComm& comm) : comm_(comm) {
    require(!comm.entered.exchange(true), "two threads are inside one communicator");
    comm.inside.lock();
    require(!comm.ended, "a communicator was used after it was aborted or destroyed");
  }
  CallGuard(const CallGuard&) = delete;
  ~CallGuard() {
    comm_.inside.unlock();
    comm_.entered = false;
  }

 private:
  ncclComm& comm_;
};

// Sets the text of ncclGetLastError, and returns `result`.
ncclResult_t fail(ncclResult_t result, const char* text);

// Returns ncclSuccess if the communicator may start another call, and otherwise the error.
ncclResult_t check_ready(const ncclComm& comm);

// Runs `body` inside the communicator, as a group of its own unless this thread has one open. The
// body leaves what remains to be done in `pending` or `grouped`.
ncclResult_t call(ncclComm* comm, const std::function<ncclResult_t()>& body);

// Tries once to complete the pending call, and returns the communicator's state. The caller holds a
// CallGuard.
ncclResult_t advance(ncclComm& comm);

// Requests the connections that a group needs. The returned function says whether the peers have
// made the matching calls.
std::function<bool()> connect(ncclComm& comm, std::span<const Operation> operations);

// Enters a round of set-up, and returns a function that polls it. Once all ranks have entered, that
// function calls `then` with their entries.
std::function<ncclResult_t()> meet(ncclComm& comm, int color, int key,
                                   std::function<ncclResult_t(std::span<const Entry>)> then);

// Ends a communicator's registrations.
void forget_registrations(ncclComm& comm);

// Moves a group's data, on a stream's thread. Returns early only if the communicator is aborted.
void run(ncclComm& comm, std::span<const Operation> operations);

}  // namespace nccl_double
