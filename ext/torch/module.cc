// The `torch.distributed` backend, as a Python module. unisono/_torch.py compiles and loads it.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "gloo.hpp"

PYBIND11_MODULE(_unisono_c10d, module) {
  using unisono::python::Signals;
  using unisono::pytorch::Backend;
  using unisono::pytorch::GlooStandIn;
  using Shared = unisono::python::SharedGroup;
  module.def("start", [](void* signal_state) {
    Signals::adopt(static_cast<Signals::State*>(signal_state));
  });
  module.def("create", [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                          std::chrono::milliseconds timeout, const std::string& name,
                          const std::vector<int>& job_ranks, bool connects) {
    const auto backend = c10::make_intrusive<Backend>(
        store, rank, size,
        unisono::Options{.timeout = timeout, .name = name, .job_ranks = job_ranks});
    if (connects) backend->connect();
    return c10::intrusive_ptr<c10d::Backend>(backend);
  });
  pybind11::class_<GlooStandIn, c10d::Backend, c10::intrusive_ptr<GlooStandIn>>(module,
                                                                                "GlooStandIn")
      .def(pybind11::init([](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                             const c10::intrusive_ptr<c10d::Backend::Options>& options,
                             const std::string& name, const std::vector<int>& job_ranks,
                             bool connects) {
        auto backend = c10::make_intrusive<GlooStandIn>(
            store, rank, size,
            unisono::Options{.timeout = options->timeout, .name = name, .job_ranks = job_ranks},
            options);
        if (connects) backend->connect_or_find_gloo();
        return backend;
      }))
      .def_property_readonly("options", &GlooStandIn::getBackendOptions)
      .def("_set_default_timeout", &GlooStandIn::setTimeout);
  module.def("use_gloo", [](decltype(GlooStandIn::Makers::options) options,
                            decltype(GlooStandIn::Makers::backend) backend) {
    GlooStandIn::makers() = {std::move(options), std::move(backend)};
  });
  module.def("is_ours", [](const c10::intrusive_ptr<c10d::Backend>& any) {
    return dynamic_cast<const Backend*>(any.get()) != nullptr;
  });
  module.def("set_timeout", [](c10d::Backend& any, std::chrono::milliseconds timeout) {
    any.setTimeout(timeout);
  });
  // Returns the communicator in a capsule and the time-out, or None for another kind of backend.
  module.def("share", [](const c10::intrusive_ptr<c10d::Backend>& any) -> pybind11::object {
    const auto* backend = dynamic_cast<const Backend*>(any.get());
    if (backend == nullptr) return pybind11::none();
    const pybind11::capsule capsule(new Shared(backend->share()),
                                    [](void* shared) { delete static_cast<Shared*>(shared); });
    return pybind11::make_tuple(capsule, backend->session().group().timeout.load());
  });
  module.def("summer", [](const c10::intrusive_ptr<c10d::Backend>& any) {
    return pybind11::cpp_function([any, &session = dynamic_cast<Backend&>(*any).session()](
                                      const at::Tensor& tensor) { return session.sum_of(tensor); });
  });
  module.def("issued", [] { return unisono::pytorch::Context::issued.load(); });
  module.def("call_back",
             [](uint64_t attached_at, pybind11::handle callback, pybind11::handle future) {
               const unisono::pytorch::ContextScope context;
               // One that a callback attaches is a part of that callback.
               if (!std::exchange(context->is_dated, true)) context->attached_at = attached_at;
               return callback(future);
             });
  module.def("drain_all", &Backend::drain_all);
}
