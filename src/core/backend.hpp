// What runs a communicator's calls. Ordering, threads and futures are the API layer's.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <unisono/options.hpp>
#include <unisono/transfer.hpp>

#include "core/call.hpp"
#include "core/function_ref.hpp"
#include "core/one_sided.hpp"

namespace unisono::internal {

// Told once, by whichever thread notices, that a batch of transfers has ended. It may not post.
class Completion {
 public:
  virtual void complete(std::optional<Error> error) = 0;

  // Whether one of the user's threads does nothing until then.
  virtual bool blocks() const { return false; }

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

// What is known of a group, without asking anyone.
struct GroupStatus {
  std::optional<Error> failure = {};  // the one that has been published
  std::vector<int> gone = {};         // they may well have finished their work
};

// How many collectives a rank has put on streams, and the last that a stream has passed.
struct StreamProgress {
  uint64_t enqueued = 0;
  uint64_t finished = 0;
};

class Backend;

// What a shrink leaves one rank.
struct ShrinkResult {
  std::unique_ptr<Backend> backend;
  std::vector<int> parent_ranks;
  // While this lives, ranks that were left out can learn so, and do not take us for dead.
  std::shared_ptr<void> witness = {};
};

// Collectives (`run`, `split`, `shrink` and `allocate`) come one at a time. All else may be called
// from any thread.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual bool spans_hosts() { return false; }

  // Runs a checked or refused call to its end.
  virtual void run(const Call& call) = 0;

  // Null for no_color. `refusal` is as in Call.
  virtual std::unique_ptr<Backend> split(int color, int key, const Options& options,
                                         const Error* refusal) = 0;

  // Once, after the communicator has failed.
  virtual ShrinkResult shrink(const Options& options) = 0;

  virtual OneSided& one_sided() = 0;
  // Null if it works on host memory alone.
  virtual Streams* streams() { return nullptr; }

  // Starts checked transfers. If it throws, it has started none.
  virtual void post(std::span<const Transfer> transfers, Millis timeout,
                    Completion& completion) = 0;

  // Drives every posted transfer until `done()`, which must become true through a completion.
  virtual void progress(FunctionRef<bool()> done) = 0;

  // Fails the communicator on all ranks, unless it has failed already.
  virtual void fail(const Error& error) = 0;

  virtual std::optional<Error> health() = 0;
  virtual GroupStatus status() = 0;
  // The same as status().failure, at next to no cost.
  virtual std::optional<Error> failure() = 0;

  // As the control plane of a GPU backend. Another rank's tally may be unknown.
  virtual void publish(StreamProgress /*own*/) {}
  virtual std::optional<StreamProgress> progress_of(int /*rank*/) { return std::nullopt; }

  virtual Algorithm last_algorithm() const = 0;
  virtual std::string describe() const = 0;
};

}  // namespace unisono::internal
