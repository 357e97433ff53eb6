// A backend's sends and receives.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include <unisono/error.hpp>
#include <unisono/transfer.hpp>

#include "core/deadline.hpp"
#include "core/function_ref.hpp"

namespace unisono::internal {

// The callback for a batch of transfers. complete() is called once, by whichever thread notices
// that the batch has ended, and must not post transfers.
class Completion {
 public:
  virtual void complete(std::optional<Error> error) = 0;

  // Whether one of the user's threads is blocked until the batch ends.
  virtual bool blocks() const { return false; }
  // Whether a thread is waiting for the batch right now, in the call or on its Future.
  virtual bool is_awaited() const { return blocks(); }

 protected:
  ~Completion() = default;
};

class BlockingTransfers final : public Completion {
 public:
  void complete(std::optional<Error> error) override {
    error_ = std::move(error);
    done_ = true;
  }

  bool blocks() const override { return true; }
  bool done() const { return done_; }
  const std::optional<Error>& error() const { return error_; }

 private:
  std::optional<Error> error_;
  std::atomic<bool> done_{false};
};

// Thread-safe.
class Transfers {
 public:
  // Starts a batch of transfers that have passed the Checker. If post() throws, none has started.
  virtual void post(std::span<const Transfer> transfers, Millis timeout,
                    Completion& completion) = 0;

  // A shortcut for a blocking call: completes a send that need not wait, or a receive whose message
  // is here or about to be. Returns false, having done nothing but write to its output, in any
  // other case.
  virtual bool complete_at_once(const Transfer& /*transfer*/) { return false; }
  // Drives every posted transfer until `done()` is true. That is seen at once only if a Completion
  // or `before_sleep` has made it so. `before_sleep` runs many times a second, and must not throw.
  virtual void progress(FunctionRef<bool()> done, FunctionRef<void()> before_sleep) = 0;

  // The ranks that the batch of `completion` still waits for. None if that batch has ended.
  virtual std::vector<int> awaited_by(const Completion* completion) = 0;
  // Ends with `error` the receives that have no message yet, or only those that have no time-out.
  virtual void cancel_receives(const Error& error, bool only_standing) = 0;

 protected:
  ~Transfers() = default;
};

}  // namespace unisono::internal
