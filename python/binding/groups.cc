// Forming groups, and the methods of a group as Python sees them.
#include <nanobind/stl/unique_ptr.h>

#include "group.hpp"

namespace unisono::python {
namespace {

template <class Form>
std::unique_ptr<Group> form(const nb::dict& given, const Options& base, const Form& body) {
  const Options options = options_of(given, base);
  Communicator comm = waiting([&] { return body(options); });
  return comm ? std::make_unique<Group>(std::move(comm), options) : nullptr;
}

// Reads the arguments of a blocking collective. If they are bad, calls Communicator::refuse, so
// that the other ranks do not wait.
template <class Read>
auto or_refuse(const Group& group, const Read& read) {
  try {
    return read();
  } catch (const std::exception&) {
    waiting([cause = as_error(), comm = group.communicator()] { return comm->refuse(cause); });
    throw;
  }
}

void bind_forming(nb::module_& module, nb::class_<Group>& group) {
  module.def("connect", [](const nb::dict& given) {
    return form(given, {}, [](const Options& options) { return connect(options); });
  });
  module.def("connect_by_id", [](std::string_view id, int rank, int size, const nb::dict& given) {
    return form(given, {}, [&](const Options& options) {
      return connect(CliqueId::from_string(id), rank, size, options);
    });
  });
  module.def("connect_through", [](nb::handle store, int rank, int size, const nb::dict& given) {
    return form(given, {}, [&, native = store_of(store)](const Options& options) {
      return connect(native, rank, size, options);
    });
  });
  // The capsule is from the PyTorch backend, which goes on using the communicator.
  module.def("adopt", [](const nb::capsule& capsule, const nb::dict& given) {
    return std::make_unique<Group>(*static_cast<SharedGroup*>(capsule.data()),
                                   options_of(given, {}));
  });
  module.def("in_process", [](int size, const nb::dict& given) {
    const Options options = options_of(given, {});
    nb::list groups;
    for (Communicator& comm : waiting([&] { return in_process(size, options); }))
      groups.append(nb::cast(std::make_unique<Group>(std::move(comm), options)));
    return groups;
  });
  group.def(
      "split",
      [](const Group& self, nb::handle color, nb::handle key, const nb::dict& given) {
        const auto [own_color, own_key] = or_refuse(self, [&] {
          options_of(given, {});
          return std::pair(color.is_none() ? no_color : int_of("color", color), int_of("key", key));
        });
        return form(given, self.options(),
                    [comm = self.communicator(), color = own_color, key = own_key](
                        const Options& options) { return comm->split(color, key, options); });
      },
      nb::arg().none(), nb::arg().none(), nb::arg());
  group.def(
      "grow",
      [](const Group& self, nb::handle at_least, nb::handle store) {
        const auto asked = or_refuse(self, [&] {
          return std::pair(int_of("at_least", at_least),
                           store.is_none() ? nullptr : store_of(store));
        });
        return form({}, self.options(), [&, comm = self.communicator()](const Options& /*kept*/) {
          return comm->grow(asked.first, asked.second);
        });
      },
      nb::arg().none(), nb::arg().none());
  module.def(
      "join",
      [](nb::handle store, const nb::dict& given) {
        return form(given, {},
                    [native = store.is_none() ? nullptr : store_of(store)](const Options& options) {
                      return native ? join(native, options) : join(options);
                    });
      },
      nb::arg().none(), nb::arg());
  group.def("shrink", [](const Group& self, const nb::list& without, const nb::dict& given) {
    std::vector<int> gone;
    for (const nb::handle rank : without) gone.push_back(int_of("without", rank));
    return form(given, self.options(), [&gone, comm = self.communicator()](const Options& options) {
      return comm->shrink_without(gone, options);
    });
  });
}

void bind_calls(nb::class_<Group>& group) {
  const auto any = nb::arg().none();
  using Object = nb::handle;
  group
      .def(
          "collective",
          [](Group& self, std::string_view name, Object in, Object out, Object op, Object root,
             Object targets, Object async_op, Object stream, Object timeout, Object label) {
            return self.collective(name, in, out, op, root, targets,
                                   {is_true(async_op), stream, timeout, label});
          },
          nb::arg(), any, any, any, any, any, any, any, any, any)
      .def(
          "transfer",
          [](Group& self, bool is_send, Object array, Object peer, Object tag, Object async_op,
             Object stream, Object timeout) {
            const GivenTransfer side{is_send, array, peer, tag};
            return self.transfers({&side, 1}, {is_true(async_op), stream, timeout});
          },
          nb::arg(), any, any, any, nb::arg(), any, any)
      .def(
          "recv_up_to",
          [](Group& self, Object array, Object peer, Object tag, Object async_op, Object timeout) {
            const GivenTransfer side{false, array, peer, tag, /*may_be_short=*/true};
            return self.transfers({&side, 1}, {is_true(async_op), nb::none(), timeout});
          },
          any, any, any, nb::arg(), any)
      .def(
          "transfers",
          [](Group& self, const nb::list& transfers, Object async_op, Object stream,
             Object timeout) {
            std::vector<GivenTransfer> sides;
            for (const Object entry : transfers) {
              if (!nb::isinstance<nb::tuple>(entry) || nb::len(entry) != 4)
                reject("group: each entry must come from Transfer.send or Transfer.recv");
              const auto fields = nb::borrow<nb::tuple>(entry);
              sides.push_back({is_true(fields[0]), fields[1], fields[2], fields[3]});
            }
            return self.transfers(sides, {is_true(async_op), stream, timeout});
          },
          nb::arg(), nb::arg(), any, any);
}

void bind_reduction(nb::module_& module) {
  nb::class_<Reduction>(module, "Reduction")
      .def("__init__", [](Reduction* self, std::string name, size_t bytes, nb::handle function) {
        const auto combine = [bytes, shared = share(function)](const void* left, const void* right,
                                                               void* out, size_t count) {
          const Visit visit;
          if (!visit.is_admitted()) throw Error(Code::aborted, "Python is shutting down");
          const auto view = [&](const void* data, int access) {
            return nb::steal(PyMemoryView_FromMemory(static_cast<char*>(const_cast<void*>(data)),
                                                     static_cast<Py_ssize_t>(count * bytes),
                                                     access));
          };
          try {
            (*shared)(view(left, PyBUF_READ), view(right, PyBUF_READ), view(out, PyBUF_WRITE));
          } catch (nb::python_error& raised) {
            const std::string summary = nb::repr(raised.value()).c_str();
            raised.discard_as_unraisable(*shared);  // prints the traceback
            throw Error(Code::aborted, summary);
          }
        };
        new (self) Reduction(std::move(name), bytes, combine);
      });
}

void bind_symmetric(nb::module_& module, nb::class_<Group>& group) {
  const auto any = nb::arg().none();
  using Object = nb::handle;
  nb::class_<SymmetricBuffer>(module, "Allocation")
      .def("address", [](const SymmetricBuffer& self, int rank) {
        return reinterpret_cast<uintptr_t>(self.peer(rank).data());
      });
  group
      .def("allocate",
           [](const Group& self, Object describe, bool on_device) {
             const Buffer wanted = or_refuse(self, [&] {
               if (!on_device && self.options().backend == "nvshmem")
                 throw Error(Code::unsupported,
                             "NumPy cannot view NVSHMEM's memory. Use allocate_on_device");
               const nb::object description = describe();
               const Array sample(nb::object(description[1]), "the array", Array::Use::read, {});
               return Buffer(nullptr, nb::cast<size_t>(description[0]) * sample.width(),
                             sample.buffer().dtype());
             });
             return waiting([&, comm = self.communicator()] {
               return on_device ? comm->allocate_on_device(wanted.count(), wanted.dtype())
                                : comm->allocate(wanted.count(), wanted.dtype());
             });
           })
      .def("put", &Group::put, any, any, nb::arg())
      .def("get", &Group::get, any, any, nb::arg())
      .def("put_signal", &Group::put_signal, any, any, any, nb::arg(), nb::arg(), nb::arg())
      .def("wait_signal", &Group::wait_signal, any, nb::arg(), nb::arg(), nb::arg(), any)
      .def("fence", [](const Group& self) { self.communicator()->fence(); })
      .def("quiet", [](const Group& self) { self.communicator()->quiet(); });
}

}  // namespace

void bind_groups(nb::module_& module) {
  nb::class_<Group> group(module, "Group");
  group.def("rank", [](const Group& self) { return self.communicator()->rank(); })
      .def("size", [](const Group& self) { return self.communicator()->size(); })
      .def("job_rank", [](const Group& self) { return self.communicator()->job_rank(); })
      .def("name", [](const Group& self) { return self.communicator()->name(); })
      .def("statistics",
           [](const Group& self) {
             using Seconds = std::chrono::duration<double>;
             const Statistics all = self.communicator()->statistics();
             return nb::make_tuple(all.calls, all.transfers, all.bytes, all.last_arrivals,
                                   Seconds(all.waited).count(), Seconds(all.elapsed).count());
           })
      .def("parent_ranks",
           [](const Group& self) {
             const std::span<const int> ranks = self.communicator()->parent_ranks();
             return std::vector<int>(ranks.begin(), ranks.end());
           })
      .def("abort",
           [](const Group& self) {
             const std::shared_ptr<Communicator> comm = self.communicator();
             const WithoutGil released;
             comm->abort();
           })
      .def("health",
           [](const Group& self) {
             const Health health = self.communicator()->health();
             return health.error ? exception_of(*health.error) : nb::none();
           })
      .def("last_algorithm",
           [](const Group& self) { return to_string(self.communicator()->last_algorithm()); })
      .def("describe", [](const Group& self) { return self.communicator()->to_string(); })
      .def("address",
           [](const Group& self) { return reinterpret_cast<uintptr_t>(self.communicator().get()); })
      .def(
          "close",
          [](Group& self, std::optional<double> grace) {
            Signals::refuse_in_handler();
            self.close(grace);
            waiting([] { return 0; });  // raises any exception from a signal handler
          },
          nb::arg().none());
  bind_forming(module, group);
  bind_calls(group);
  bind_reduction(module);
  bind_symmetric(module, group);
}

}  // namespace unisono::python
