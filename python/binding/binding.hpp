// Helpers shared by the extension module. The module is private: the package's Python classes are
// the interface.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <string>

#include <unisono/unisono.hpp>

#include "../../ext/interpreter.hpp"
#include "visit.hpp"

namespace unisono::python {

namespace nb = nanobind;

void bind_future(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_stores(nb::module_& module);

// Accepts one of the library's stores, or any Python object with `set` and `get`.
std::shared_ptr<Store> store_of(nb::handle store);

// `base`, changed by a dictionary of keyword arguments.
Options options_of(const nb::dict& given, Options base);
std::chrono::milliseconds duration_of(const char* name, nb::handle seconds,
                                      bool may_be_zero = false);
int int_of(const char* name, nb::handle value);
inline bool is_true(nb::handle value) { return static_cast<bool>(nb::bool_(value)); }

// Calls Python code, which a daemon thread may never return from: see unless_shutting_down().
nb::object call_python(nb::handle function, const nb::tuple& arguments);
nb::object call_python(const char* module, const char* function, const nb::tuple& arguments);

nb::object exception_of(const Error& error);

// Converts the C++ or Python exception that is being handled to an Error.
Error as_error();

[[noreturn]] inline void reject(const std::string& why) {
  throw Error(Code::invalid_argument, why);
}

// The enumerator, up to `last`, for which to_string() returns `name`.
template <class Enum>
Enum enum_of(const char* what, nb::handle name, Enum last) {
  std::string_view text;
  nb::try_cast(name, text);
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    if (to_string(static_cast<Enum>(value)) == text) return static_cast<Enum>(value);
  }
  if (!text.empty()) {
    const nb::object plain = name.attr("strip")().attr("lower")();
    if (!plain.equal(name)) return enum_of(what, plain, last);
  }
  std::string known;
  for (int value = 0; value <= static_cast<int>(last); ++value)
    known.append(value == 0 ? "" : ", ").append(to_string(static_cast<Enum>(value)));
  const std::string given = text.empty() ? std::string("of type ") + Py_TYPE(name.ptr())->tp_name
                                         : "'" + std::string(text) + "'";
  reject(std::string(what) + " is " + given + ", and must be one of " + known);
}

// Runs `body` without the GIL. If a Python signal handler raises meanwhile, its exception is thrown
// in place of the body's result or error.
template <class Body>
auto waiting(const Body& body) {
  Signals::refuse_in_handler();
  decltype(body()) result{};
  std::exception_ptr failure;
  {
    const WithoutGil released;
    try {
      result = body();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  if (Signals::have_raised()) {
    Signals::restore();
    throw nb::python_error();
  }
  if (failure) std::rethrow_exception(failure);
  return result;
}

// A reference that any thread may drop.
inline std::shared_ptr<nb::object> share(nb::handle object) {
  return {new nb::object(nb::borrow(object)), [](nb::object* held) {
            if (const Visit visit; visit.is_admitted()) delete held;
          }};
}

}  // namespace unisono::python
