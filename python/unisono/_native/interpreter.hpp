// Living with CPython while a call waits: its lock, and Ctrl-C. The extension and the PyTorch
// backend each compile a copy.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <chrono>
#include <optional>
#include <utility>

#include <unisono/error.hpp>

namespace unisono::python {

// Runs a step of Python's C API that may take the GIL. During shutdown Python unwinds a daemon
// thread that does so. Our frames would abort on that, so the thread stops here instead.
// That does not work from inside a catch block.
template <class Step>
auto unless_shutting_down(const Step& step) noexcept {
  try {
    return step();
  } catch (...) {
    while (true) pause();
  }
}

// Lets other Python threads run, if this one holds the GIL.
class WithoutGil {
 public:
  WithoutGil() {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) saved_ = state_ = PyEval_SaveThread();
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_ != nullptr) resume(state_);
  }

 private:
  friend class WithGil;

  static void resume(PyThreadState* state) {
    saved_ = nullptr;
    unless_shutting_down([state] { PyEval_RestoreThread(state); });
  }

  static inline thread_local PyThreadState* saved_ = nullptr;
  PyThreadState* state_ = nullptr;
};

// Takes the GIL back inside a WithoutGil, from the state that it saved: PyGILState_Ensure crashes
// once the interpreter has ended. Anywhere else, it is that call.
class WithGil {
 public:
  WithGil() {
    if (PyThreadState* state = WithoutGil::saved_) {
      WithoutGil::resume(state);
    } else {
      ensured_ = unless_shutting_down([] { return PyGILState_Ensure(); });
    }
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() {
    if (ensured_) {
      PyGILState_Release(*ensured_);
    } else {
      WithoutGil::saved_ = PyEval_SaveThread();
    }
  }

 private:
  std::optional<PyGILState_STATE> ensured_;
};

// Runs Python's signal handlers while the main thread waits in the library.
class Signals {
 public:
  // With the GIL held, when the module loads.
  static void set_main_thread(unsigned long id) { main_thread_ = id; }

  // For Options::interrupted: whether a handler has raised. The second runs them only on Ctrl-C,
  // and leaves other signals until the call has returned.
  static bool poll() { return run_handlers(false); }
  static bool poll_ctrl_c() { return run_handlers(true); }

  // A call that a handler made now would queue behind the one that its own thread is in.
  static void refuse_in_handler() {
    if (PyThread_get_thread_ident() != main_thread_ || !is_handling_) return;
    throw Error(
        Code::invalid_argument,
        "a signal handler cannot communicate while it interrupts a call. Have it set a flag");
  }

  // For a wait that has nowhere to raise to: if a handler has raised, Python hears Ctrl-C anew.
  static void defer() {
    if (!have_raised()) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    raised_ = false;
    for (PyObject* part : {type_, value_, traceback_}) Py_XDECREF(part);
    PyErr_SetInterrupt();
    PyGILState_Release(state);
  }

  // With the GIL held: takes Python's current exception for one that a handler has raised.
  static void keep_current() {
    if (PyThread_get_thread_ident() != main_thread_ || raised_) return PyErr_Clear();
    PyErr_Fetch(&type_, &value_, &traceback_);
    raised_ = true;
  }

  static bool have_raised() { return PyThread_get_thread_ident() == main_thread_ && raised_; }

  // With the GIL held, if have_raised(): makes that Python's current exception.
  static void restore() {
    raised_ = false;
    PyErr_Restore(type_, value_, traceback_);
  }

 private:
  static bool run_handlers(bool only_for_ctrl_c) {
    using namespace std::chrono_literals;
    if (PyThread_get_thread_ident() != main_thread_ || Py_IsInitialized() == 0) return false;
    // Taking the GIL from a busy thread takes milliseconds.
    const auto now = std::chrono::steady_clock::now();
    if (raised_ || is_handling_ || now - last_poll_ < 50ms) return raised_;
    last_poll_ = now;
    const PyGILState_STATE state = PyGILState_Ensure();
    if (PyErr_Occurred() == nullptr && (!only_for_ctrl_c || PyOS_InterruptOccurred() != 0)) {
      if (only_for_ctrl_c) PyErr_SetInterrupt();  // asking has cleared it
      is_handling_ = true;
      if (PyErr_CheckSignals() != 0) keep_current();
      is_handling_ = false;
    }
    PyGILState_Release(state);
    return raised_;
  }

  static inline unsigned long main_thread_ = 0;

  // Only the main thread touches the rest.
  static inline std::chrono::steady_clock::time_point last_poll_;
  static inline bool is_handling_ = false;
  static inline bool raised_ = false;
  static inline PyObject* type_ = nullptr;
  static inline PyObject* value_ = nullptr;
  static inline PyObject* traceback_ = nullptr;
};

}  // namespace unisono::python
