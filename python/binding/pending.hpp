// Async calls that have not ended, and the arrays that they keep alive. Everything needs the GIL.
#pragma once

#include <list>
#include <map>
#include <memory>

#include "array.hpp"

namespace unisono::python {

// The length of a message that may be shorter than its array.
struct Received {
  size_t count = 0;
  size_t width = 1;  // as Array::width()
};

// One async call, and the arrays that it uses.
class Pending {
 public:
  Pending(Future future, Arrays arrays) : future_(std::move(future)), arrays_(std::move(arrays)) {}

  // Returns whether the call has ended. If so, writes back strided outputs and releases the arrays.
  bool try_finish();
  // Waits for the call, and returns what Future::source does. `timeout` is None or seconds.
  int wait(nb::handle timeout);
  // Empty once the call has been finished.
  const std::optional<Arrays>& arrays() const { return arrays_; }
  const Future& future() const { return future_; }

  std::shared_ptr<Received> received;
  bool has_callback = false;
  bool is_standing =
      false;  // receives with no time-out, which the Communicator's destructor cancels

 private:
  Future future_;
  std::optional<Arrays> arrays_;
};

// What Python knows as a Future.
struct Outcome {
  static nb::object of_blocking(int source, std::shared_ptr<Received> received);

  std::shared_ptr<Pending> call;  // null for a blocking call
  int source = -1;
  std::shared_ptr<Received> received = nullptr;
};

// A communicator's pending calls. Each method's cost is constant or logarithmic on average.
class PendingCalls {
 public:
  void add(const std::shared_ptr<Pending>& call, bool is_collective);
  // Finishes and drops calls that have ended: every such collective, and in time each transfer.
  void reap();
  // Collectives run in order, so each must see the results of earlier ones, which a packed copy of
  // a strided array would hide. Returns a collective that one on `arrays` must wait for, or null.
  std::shared_ptr<Pending> find_dependency(const Arrays& arrays) const;

  // The oldest call that is not standing, or null.
  std::shared_ptr<Pending> oldest() const;
  bool has_callbacks() const;

 private:
  // The arrays of pending collectives, by their first address.
  struct Index {
    using Entries = std::multimap<uintptr_t, std::pair<const Array*, std::shared_ptr<Pending>>>;

    Entries entries;
    uintptr_t longest = 0;
  };

  struct Collective {
    std::shared_ptr<Pending> call;
    std::vector<std::pair<Index*, Index::Entries::iterator>> entries = {};
  };

  std::list<Collective> collectives_;
  std::list<std::shared_ptr<Pending>> transfers_;
  size_t reaps_since_sweep_ = 0;
  Index copies_;
  Index others_;
};

}  // namespace unisono::python
