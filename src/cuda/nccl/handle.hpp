// Owns an NCCL communicator. It is always a non-blocking one: only those can be given up safely
// while a call waits for a peer.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "cuda/backend/carrier.hpp"
#include "cuda/nccl/library.hpp"

namespace unisono::internal::nccl {

// Thread-safe.
class Handle {
 public:
  // Collectives: a new group, and Carrier::split.
  static std::unique_ptr<Handle> create(const Site& site);
  std::unique_ptr<Handle> split(int color, const Site* part);

  explicit Handle(Site site);
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  const Site& site() const { return site_; }
  // A byte of device memory, for a barrier to reduce.
  void* token() const { return token_; }

  // Makes the calls of `body` as one group, and returns once they are ordered on `stream`.
  void group(CUstream stream, FunctionRef<void(Comm, CUstream)> body);

  // As in Carrier.
  void report_faults();
  void abort();

 private:
  void group_on(CUstream stream, FunctionRef<void(Comm, CUstream)> body);
  // False while NCCL works in the background. Throws its error.
  bool is_idle();
  void release(bool aborts);

  Site site_;
  std::shared_ptr<Resources> resources_;  // freeing can wait for the device, so they go with NCCL
  void* token_ = nullptr;
  CUstream side_stream_ = nullptr;
  CUevent crossing_ = nullptr;
  std::mutex mutex_;
  // NCCL writes a split's result late, so the place must outlive the parent's attempt.
  std::shared_ptr<Comm> comm_ = std::make_shared<Comm>();
  std::shared_ptr<Comm> unfinished_part_;
  // Communicators that share resources share NCCL's abort flag, and then end calls with no error.
  std::shared_ptr<std::atomic<bool>> family_aborted_ = std::make_shared<std::atomic<bool>>(false);
  bool ready_ = false;
  bool released_ = false;
};

}  // namespace unisono::internal::nccl
