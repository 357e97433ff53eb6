// A communicator, with the arrays of its calls that have not ended.
#pragma once

#include <list>
#include <memory>

#include "array.hpp"

namespace unisono::python {

// One call. All of it needs the GIL.
class Pending {
 public:
  Pending(Future future, Arrays arrays, bool is_collective)
      : future_(std::move(future)), arrays_(std::move(arrays)), is_collective_(is_collective) {}

  // If the call has ended: writes back strided outputs, and lets go of the arrays.
  bool settle();
  // Returns the source.
  int wait();
  // Whether a later collective on `later` needs this one's results first.
  bool comes_before(const Arrays& later) const {
    return is_collective_ && arrays_ && later.depend_on(*arrays_);
  }
  const Future& future() const { return future_; }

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
};

// All of it needs the GIL, which also guards it. The library's threads never take the GIL to let go
// of an array: a later call does that.
class Group {
 public:
  Group(Communicator communicator, Options options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() {
    close({});
    Signals::defer();
  }

  // Aborts the async calls that last longer than `patience`, in seconds. A blocking call in another
  // thread keeps the communicator until it returns.
  void close(std::optional<double> patience);
  // Throws if it is closed.
  std::shared_ptr<Communicator> communicator() const;
  const Options& options() const { return options_; }

  // These give a Pending, or for a blocking call its source.
  nb::object collective(std::string_view name, nb::handle in, nb::handle out, nb::handle op,
                        nb::handle root, nb::handle targets, How how);
  // Each is (is_send, array, peer, tag).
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
};

}  // namespace unisono::python
