// The interface that runs a communicator's calls. The API layer above it owns call ordering,
// threads and futures.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <unisono/options.hpp>

#include "core/call.hpp"
#include "core/health.hpp"
#include "core/one_sided.hpp"
#include "core/plan.hpp"
#include "core/transfers.hpp"

namespace unisono::internal {

class Backend;

struct ShrinkResult {
  std::unique_ptr<Backend> backend;
  std::vector<int> parent_ranks;  // the old rank of each new one
};

class Backend {
 public:
  Backend(int rank, int size) : rank_(rank), size_(size) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // run(), split() and shrink() are collectives. The caller makes one such call at a time.

  // Runs a call to completion. The call has either passed the Checker or carries a `refusal`.
  virtual void run(const Call& call) = 0;
  // Sets how a plan is run, which by default is by run().
  virtual void prepare(Plan& plan) {
    plan.runner = this;
    plan.run = [](Plan& own, const void* in, void* out) {
      static_cast<Backend*>(own.runner)->run(own.with_buffers(in, out));
    };
  }
  // These two complete `options` with the new group's name and job ranks.

  // Returns null for no_color. `refusal` is this rank's argument error, if any: see Call::refusal.
  virtual std::unique_ptr<Backend> split(int color, int key, Options& options,
                                         const Error* refusal) = 0;
  // Called once, after the communicator has failed. `gone` has the other ranks that the caller
  // declares dead, ascending and each once.
  virtual ShrinkResult shrink(const std::vector<int>& gone, Options& options) = 0;

  // The methods below may be called from any thread.

  virtual GroupHealth& health() = 0;
  virtual Transfers& transfers() = 0;
  virtual OneSided& one_sided() = 0;
  // Null if the backend works on host memory alone.
  virtual Streams* streams() { return nullptr; }

  // As in the Registration.
  virtual std::string_view name() { return "host"; }

  // For Communicator::last_algorithm and to_string.
  virtual Algorithm last_algorithm() const = 0;
  virtual std::string describe() const = 0;

 private:
  int rank_;
  int size_;
};

}  // namespace unisono::internal
