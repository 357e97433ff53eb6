// The Communicator that stands beside one of the program's NCCL communicators, and how its failure
// reaches the program.
//
// After a fault, our kernels keep the stream waiting, so that a program which polls
// ncclCommGetAsyncError never reads their spoilt output. A program that does not ask within two
// seconds may be waiting for that stream, so it is then released, and the next call gives the
// error. But a program that replays graphs might make no next call, so that one is ended.
#pragma once

#include <atomic>
#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>

#include <unisono/cuda_vendor.hpp>

#include "real.hpp"

namespace unisono::nccl {

// Prints a line on stderr, unless this process has printed that line before.
void say_once(const std::string& text);
// The text for ncclGetLastError: ours if there is one since the last new communicator, or NCCL's.
const char* last_error(ncclComm_t comm);
// Sets that text, prints it, and returns the code.
ncclResult_t report(const Error& error);

// Thread-safe.
class Companion : public std::enable_shared_from_this<Companion> {
 public:
  // Null unless the program has `comm` through the layer. Always null for a call from NCCL itself.
  static std::shared_ptr<Companion> of(ncclComm_t comm);

  explicit Companion(bool blocks);
  // From now on, of() finds it.
  void stand_beside(ncclComm_t real);
  // From now on it does not. Returns the Communicator.
  std::shared_ptr<Communicator> retire();
  // The options for its Communicator.
  Options options();
  void adopt(Communicator communicator);
  // Null if the communicator runs on NCCL alone.
  std::shared_ptr<Communicator> communicator();

  // For a non-blocking communicator: work that the program polls for.
  void set_work(std::shared_future<ncclResult_t> work);
  void await_work();
  bool is_aborting() const { return is_aborting_; }
  // Polls NCCL until it has done its own such work on `comm`, or until stop_polling().
  ncclResult_t await_real(ncclComm_t comm);
  void stop_polling() { is_polling_ = false; }

  void note_call(const Future& call, cudaStream_t stream);
  // The error for a new call, or ncclSuccess.
  ncclResult_t admit();
  ncclResult_t failure_if_any();
  // Notes that a call of the program is about to return `error`, and gives its code.
  ncclResult_t tell(const Error& error);

  // These implement NCCL's functions.
  ncclResult_t async_error();
  ncclResult_t destroy();
  ncclResult_t finalize();
  // Retires it, and ends its calls that are under way.
  std::shared_ptr<Communicator> stop();

  const bool is_blocking;

 private:
  void on_failure(const Error& error);
  ncclResult_t state_of_work();

  std::mutex mutex_;
  std::condition_variable changed_;
  ncclComm_t real_ = nullptr;
  std::shared_ptr<Communicator> communicator_;
  std::shared_future<ncclResult_t> work_;
  Future last_call_;
  std::optional<Error> failure_;
  bool has_graphs_ = false;
  bool was_polled_ = false;   // since the failure
  bool is_released_ = false;  // the program will not trust the stream's outputs
  bool is_finalizing_ = false;
  std::atomic<bool> is_aborting_{false};
  std::atomic<bool> is_polling_{true};
  std::mutex revoke_mutex_;
};

}  // namespace unisono::nccl
