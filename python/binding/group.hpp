// A communicator, with the arrays of its calls that have not ended.
#pragma once

#include <list>
#include <memory>

#include "array.hpp"

namespace unisono::python {

// One async call, and the arrays that it uses. Every method needs the GIL.
class Pending {
 public:
  Pending(Future future, Arrays arrays, bool is_collective)
      : future_(std::move(future)), arrays_(std::move(arrays)), is_collective_(is_collective) {}

  // Returns whether the call has ended. If so, writes back strided outputs and releases the arrays.
  bool try_finish();
  // Waits for the call, and returns what Future::source does. `timeout` is None or seconds.
  int wait(nb::handle timeout);
  // Whether a later collective on the arrays `later` must first wait for this call's results.
  bool comes_before(const Arrays& later) const {
    return is_collective_ && arrays_ && later.depend_on(*arrays_);
  }
  bool has_copies() const { return arrays_ && arrays_->has_copies(); }
  const Future& future() const { return future_; }

  bool has_callback = false;

 private:
  Future future_;
  std::optional<Arrays> arrays_;
  bool is_collective_;
};

// Where and for how long a call runs, as Python gave it.
struct How {
  bool async_op;
  nb::handle stream;
  nb::handle timeout;
  nb::handle label = nb::none();
};

// Every method needs the GIL, which also guards the members. The library's threads never take the
// GIL to release an array: a later call from Python releases it.
class Group {
 public:
  Group(Communicator communicator, Options options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() {
    close({});
    Signals::defer();
  }

  // Waits for the async calls, and aborts them if they last longer than `grace` seconds. A blocking
  // call in another thread keeps the communicator alive until that call returns.
  void close(std::optional<double> grace);
  // Throws if the group has been closed.
  std::shared_ptr<Communicator> communicator() const;
  const Options& options() const { return options_; }

  // collective() and transfers() return a Pending, or for a blocking call its Future::source.
  nb::object collective(std::string_view name, nb::handle in, nb::handle out, nb::handle op,
                        nb::handle root, nb::handle targets, How how);
  // Each element of `transfers` is (is_send, array, peer, tag).
  nb::object transfers(const nb::list& transfers, How how);

  void put(nb::handle remote, nb::handle local, int target) const;
  void get(nb::handle local, nb::handle remote, int source) const;
  void put_signal(nb::handle remote, nb::handle local, nb::handle signal, uint64_t value, int op,
                  int target) const;
  uint64_t wait_signal(nb::handle signal, int compare, uint64_t value, int source,
                       nb::handle timeout) const;

 private:
  struct Setting;

  template <class Body>
  nb::object start(Setting& setting, const Body& body);
  void reap();
  void await_quietly(const Pending& call, std::chrono::steady_clock::time_point limit) const;

  std::shared_ptr<Communicator> communicator_;
  Options options_;
  std::list<std::shared_ptr<Pending>> pending_;
  size_t next_sweep_ = 0;         // the size of `pending_` at which reap() looks at all of it
  bool may_have_copies_ = false;  // whether a call in `pending_` may have a packed copy
};

}  // namespace unisono::python
