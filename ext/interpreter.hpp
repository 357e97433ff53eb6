// Handles the GIL and Ctrl-C while a call waits. The extension module and the PyTorch backend each
// compile a copy of this header.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <chrono>
#include <exception>
#include <optional>
#include <utility>

#include <unisono/error.hpp>

namespace unisono::python {

// Runs a step that may take the GIL, as any Python code may. During shutdown, Python unwinds a
// daemon thread that takes the GIL. Unwinding through our frames would abort the process, so the
// thread sleeps here for ever instead. C++ exceptions pass.
template <class Step>
[[gnu::noinline]] auto unless_shutting_down(const Step& step) {
  // A destructor, because catching that unwinding inside another catch block ends the process.
  struct Stop {
    ~Stop() {
      while (!has_returned && std::uncaught_exceptions() == exceptions) pause();
    }
    int exceptions = std::uncaught_exceptions();
    bool has_returned = false;
  } stop;
  if constexpr (std::is_void_v<decltype(step())>) {
    step();
    stop.has_returned = true;
  } else {
    auto result = step();
    stop.has_returned = true;
    return result;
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

// Takes the GIL. Inside a WithoutGil, this restores the saved thread state, because
// PyGILState_Ensure crashes once the interpreter has ended. Anywhere else, it calls
// PyGILState_Ensure.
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
  // Only the main thread touches the members but the first.
  struct State {
    unsigned long main_thread;
    std::chrono::steady_clock::time_point last_poll;
    bool is_handling;
    bool raised;
    PyObject* type;
    PyObject* value;
    PyObject* traceback;
  };

  // The PyTorch backend adopts the extension module's state, since they may share a communicator.
  static State* state() { return state_; }
  static void adopt(State* state) { state_ = state; }

  // Call this with the GIL held, when the module loads.
  static void set_main_thread(unsigned long id) { state_->main_thread = id; }

  // For Options::interrupted: these run the pending handlers, and return whether one has raised.
  // poll_ctrl_c() runs them only on Ctrl-C, and leaves other signals until the call has returned.
  static bool poll() { return run_handlers(false); }
  static bool poll_ctrl_c() { return run_handlers(true); }

  // Throws inside a signal handler that has interrupted a call. A new call from there would queue
  // behind the interrupted one, which cannot end until the handler returns.
  static void refuse_in_handler() {
    if (PyThread_get_thread_ident() != state_->main_thread || !state_->is_handling) return;
    throw Error(
        Code::invalid_argument,
        "a signal handler cannot communicate while it interrupts a call. Have it set a flag");
  }

  // For a wait that cannot raise, as in a destructor: if a handler has raised, drops its exception
  // and signals Ctrl-C to Python again.
  static void defer() {
    if (!have_raised()) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    state_->raised = false;
    for (PyObject* part : {state_->type, state_->value, state_->traceback}) Py_XDECREF(part);
    PyErr_SetInterrupt();
    PyGILState_Release(state);
  }

  // Saves Python's current exception as one that a signal handler raised. Needs the GIL.
  static void keep_current() {
    if (PyThread_get_thread_ident() != state_->main_thread || state_->raised) return PyErr_Clear();
    PyErr_Fetch(&state_->type, &state_->value, &state_->traceback);
    state_->raised = true;
  }

  static bool have_raised() {
    return PyThread_get_thread_ident() == state_->main_thread && state_->raised;
  }

  // Makes the saved exception Python's current one. Needs the GIL, and have_raised().
  static void restore() {
    state_->raised = false;
    PyErr_Restore(state_->type, state_->value, state_->traceback);
  }

 private:
  static bool run_handlers(bool only_for_ctrl_c) {
    using namespace std::chrono_literals;
    if (PyThread_get_thread_ident() != state_->main_thread || Py_IsInitialized() == 0) return false;
    // Polls are spaced out, because taking the GIL from a busy thread takes milliseconds.
    const auto now = std::chrono::steady_clock::now();
    if (state_->raised || state_->is_handling || now - state_->last_poll < 50ms)
      return state_->raised;
    state_->last_poll = now;
    const PyGILState_STATE state = PyGILState_Ensure();
    if (PyErr_Occurred() == nullptr && (!only_for_ctrl_c || PyOS_InterruptOccurred() != 0)) {
      if (only_for_ctrl_c) PyErr_SetInterrupt();  // the check above cleared the signal
      state_->is_handling = true;
      if (PyErr_CheckSignals() != 0) keep_current();
      state_->is_handling = false;
    }
    PyGILState_Release(state);
    return state_->raised;
  }

  static inline State own_state_{};
  static inline State* state_ = &own_state_;
};

}  // namespace unisono::python
