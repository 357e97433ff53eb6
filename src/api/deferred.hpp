// A backend that connects on a thread of its own. Calls wait for the connection, and fail if
// connecting fails.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/backend.hpp"
#include "core/doorbell.hpp"
#include "os/task.hpp"

namespace unisono::internal {

// Connects one rank, with the time-out and interrupt check of the options.
using Connector = std::function<std::unique_ptr<Backend>(const Options&)>;

class DeferredBackend final : public Backend, private GroupHealth, private Transfers {
 public:
  DeferredBackend(int rank, int size, const Options& options, Connector connector);

  // Cancels the connection attempt if it is still running.
  ~DeferredBackend() override;

  // Waits for the connection, and returns the real backend or throws. No other method may be called
  // afterwards.
  std::unique_ptr<Backend> take();

  void run(const Call& call) override { connected().run(call); }
  std::unique_ptr<Backend> split(int color, int key, Options& options,
                                 const Error* refusal) override {
    return connected().split(color, key, options, refusal);
  }
  ShrinkResult shrink(const std::vector<int>& gone, Options& options) override {
    return connected().shrink(gone, options);
  }
  OneSided& one_sided() override { return connected().one_sided(); }

  std::string_view name() override { return connected().name(); }
  Streams* streams() override { return connected().streams(); }
  GroupHealth& health() override { return *this; }
  Transfers& transfers() override { return *this; }
  Algorithm last_algorithm() const override;
  std::string describe() const override;

 private:
  // Of these methods, only progress() waits for the connection.
  void post(std::span<const Transfer> transfers, Millis timeout, Completion& completion) override;
  void progress(FunctionRef<bool()> done, FunctionRef<void()> before_sleep) override;
  std::vector<int> awaited_by(const Completion* completion) override;
  void cancel_receives(const Error& error, bool only_standing) override;
  void fail(const Error& error) override;
  std::optional<Error> failure() override;
  std::optional<Error> check() override;
  GroupStatus status() override;
  std::vector<int> late_ranks() override;
  void announce_closing() override;
  void announce(Commitment commitment) override { connected().health().announce(commitment); }
  Activity* activity() override;
  Statistics statistics() override;

  struct Posted {
    std::vector<Transfer> transfers;
    Millis timeout;
    Completion* completion;
  };

  void connect(const Options& options, Connector connector);
  void finish(std::unique_ptr<Backend> backend, std::optional<Error> error);
  void await_outcome(FunctionRef<bool()> done, FunctionRef<void()> before_sleep);
  Backend& connected();

  Options options_;
  std::shared_ptr<std::atomic<bool>> giving_up_ = std::make_shared<std::atomic<bool>>(false);

  std::mutex mutex_;
  std::vector<Posted> posted_;
  bool finishing_ = false;
  // `backend_` and `error_` never change once `finished_` is set.
  std::unique_ptr<Backend> backend_;
  std::optional<Error> error_;
  std::atomic<bool> finished_{false};
  Doorbell bell_;
  std::optional<Task> task_;
};

}  // namespace unisono::internal
