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

  explicit Handle(Site site) : site_(std::move(site)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  const Site& site() const { return site_; }

  // Makes the calls of `body` as one group, and returns once they are on their stream.
  void group(FunctionRef<void(Comm)> body);

  // As in Carrier.
  void report_faults();
  void abort();

 private:
  // False while NCCL works in the background. Throws its error.
  bool is_idle();
  void release(bool aborts);

  Site site_;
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
