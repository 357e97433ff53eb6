// unisono.Future.
#include "pending.hpp"

namespace unisono::python {
namespace {

void on_done(const Outcome& self, nb::handle callback) {
  if (!self.call) return void(callback(nb::none()));
  self.call->has_callback = true;
  const nb::tuple held = nb::make_tuple(callback, self);
  self.call->future().on_done([shared = share(held)](const Error* error) {
    const Visit visit;
    if (!visit.is_admitted()) return;
    const nb::object function = (*shared)[0];
    try {
      (*shared)[1].attr("ready")();
      function(error != nullptr ? exception_of(*error) : nb::none());
    } catch (nb::python_error& raised) {
      raised.discard_as_unraisable(function);
      throw Error(Code::aborted, "a Python callback raised");
    }
  });
}

std::optional<int> source_of(const Outcome& self, nb::handle timeout) {
  const int rank = self.call ? self.call->wait(timeout) : self.source;
  return rank < 0 ? std::nullopt : std::optional(rank);
}

}  // namespace

nb::object Outcome::of_blocking(int source, std::shared_ptr<Received> received) {
  static const nb::handle plain = nb::cast(Outcome()).release();
  return source < 0 ? nb::borrow(plain) : nb::cast(Outcome{nullptr, source, std::move(received)});
}

void bind_future(nb::module_& module) {
  const auto timeout = nb::arg("timeout") = nb::none();
  nb::class_<Outcome>(
      module, "Future",
      R"(The outcome of a call. A blocking call returns one that is complete. Thread-safe.

Dropping one neither waits nor cancels, and the call's arrays stay alive. An error that nobody
observed fails the communicator.)")
      .def(
          "ready", [](const Outcome& self) { return !self.call || self.call->try_finish(); },
          "Whether the call has ended, with or without an error.")
      .def(
          "wait", [](const Outcome& self, nb::handle limit) { source_of(self, limit); }, timeout,
          R"(Waits until the call has ended, and raises its error.

If the call is still pending after `timeout` seconds, this raises `TimeoutError`. The call itself
goes on, with its own time-out.)")
      .def("source", &source_of, timeout,
           "Waits like `wait`. For a `recv`, returns the rank that sent.")
      .def(
          "count",
          [](const Outcome& self, nb::handle limit) -> std::optional<size_t> {
            source_of(self, limit);
            if (!self.received) return std::nullopt;
            return self.received->count / self.received->width;
          },
          timeout, "Waits like `wait`. For a `recv_up_to`, returns how many elements came.")
      .def("__await__",
           [](nb::handle self) {
             return call_python("unisono._awaiting", "steps_of", nb::make_tuple(self));
           })
      .def("on_done", &on_done, nb::arg("callback"),
           R"(Runs `callback` with the call's error or None, once the call has ended.

The callback runs on a library thread, or at once if the call was a blocking one. A callback that
raises on the library thread aborts the communicator.)")
      .attr("__module__") = "unisono";
}

}  // namespace unisono::python
