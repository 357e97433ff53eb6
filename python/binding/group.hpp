// A communicator, with the arrays of its calls that have not ended.
#pragma once

#include <memory>

#include "../../ext/shared_group.hpp"
#include "pending.hpp"

namespace unisono::python {

// Where and for how long a call runs, as Python gave it.
struct How {
  bool async_op;
  nb::handle stream;
  nb::handle timeout;
  nb::handle label = nb::none();
};

struct GivenTransfer {
  bool is_send;
  nb::handle array;
  nb::handle peer;
  nb::handle tag;
  bool may_be_short = false;
};

// Every method needs the GIL, which also guards the members. The library's threads never take the
// GIL to release an array: a later call from Python releases it.
class Group {
 public:
  Group(Communicator communicator, Options options);
  Group(SharedGroup shared, Options options);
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

  // collective() and transfers() return an Outcome.
  nb::object collective(std::string_view name, nb::handle in, nb::handle out, nb::handle op,
                        nb::handle root, nb::handle targets, How how);
  nb::object transfers(std::span<const GivenTransfer> transfers, How how);

  void put(nb::handle remote, nb::handle local, int target) const;
  void get(nb::handle local, nb::handle remote, int source) const;
  void put_signal(nb::handle remote, nb::handle local, nb::handle signal, uint64_t value, int op,
                  int target) const;
  uint64_t wait_signal(nb::handle signal, int compare, uint64_t value, int source,
                       nb::handle timeout) const;

 private:
  struct Setting;

  nb::object stream_for(nb::handle given, nb::handle in, nb::handle out) const;

  template <class Body>
  nb::object start(Setting& setting, const Body& body);
  void await_quietly(const Pending& call, std::chrono::steady_clock::time_point limit) const;

  std::shared_ptr<Communicator> communicator_;
  std::function<void(bool blocks)> before_collective_;
  Options options_;
  PendingCalls pending_;
};

}  // namespace unisono::python
