// The `torch.distributed` backend, as a Python module. unisono/_torch.py compiles and loads it.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.hpp"

PYBIND11_MODULE(_unisono_c10d, module) {
  using unisono::pytorch::Backend;
  module.def("create", [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                          std::chrono::milliseconds timeout) {
    return c10::intrusive_ptr<c10d::Backend>(
        c10::make_intrusive<Backend>(store, rank, size, timeout));
  });
  module.def("drain_all", &Backend::drain_all);
  module.def("set_main_thread", &unisono::python::Signals::set_main_thread);
}
