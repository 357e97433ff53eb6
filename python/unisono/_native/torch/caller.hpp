// Tells `dist.send` and `dist.recv` from their async forms.
//
// PyTorch makes the same call of a backend for both, and then waits for the blocking one. Only the
// Python stack shows which it is. If that has no answer, the call is async, which is only slower.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>

#include "../interpreter.hpp"

namespace unisono::pytorch {

class Caller {
 public:
  // `codes` has the code objects of the two functions, which live as long as torch.
  static void set_blocking_transfers(const pybind11::tuple& codes) {
    codes_ = {codes[0].ptr(), codes[1].ptr()};
  }

  static bool waits_at_once() {
    if (PyGILState_GetThisThreadState() == nullptr) return false;
    const python::WithGil gil;
    // The blocking function calls the async one, perhaps through a decorator.
    constexpr int kDepth = 3;
    auto frame = pybind11::reinterpret_borrow<pybind11::object>(object_of(PyEval_GetFrame()));
    for (int depth = 0; depth < kDepth && frame; ++depth) {
      auto* const current = reinterpret_cast<PyFrameObject*>(frame.ptr());
      if (std::ranges::count(codes_, owned(PyFrame_GetCode(current)).ptr()) != 0) return true;
      frame = owned(PyFrame_GetBack(current));
    }
    return false;
  }

 private:
  static PyObject* object_of(void* pointer) { return static_cast<PyObject*>(pointer); }
  static pybind11::object owned(void* pointer) {
    return pybind11::reinterpret_steal<pybind11::object>(object_of(pointer));
  }

  static inline std::array<const PyObject*, 2> codes_{};
};

}  // namespace unisono::pytorch
