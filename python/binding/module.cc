// The module, and the conversions of errors and options.
#include <cmath>

#include "binding.hpp"

namespace unisono::python {

nb::object call_python(const char* module, const char* function, const nb::tuple& arguments) {
  const nb::object callable =
      unless_shutting_down([&] { return nb::module_::import_(module); }).attr(function);
  return call_python(callable, arguments);
}

nb::object call_python(nb::handle function, const nb::tuple& arguments) {
  PyObject* result =
      unless_shutting_down([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object exception_of(const Error& error) {
  const std::string_view text = error.what();
  // A truncated message may end inside a UTF-8 character.
  const auto message = nb::steal(PyUnicode_DecodeUTF8(error.what(), std::ssize(text), "replace"));
  const std::vector<int> ranks(error.ranks().begin(), error.ranks().end());
  const nb::tuple arguments = nb::make_tuple(to_string(error.code()), message, ranks);
  return call_python("unisono._errors", "make_error", arguments);
}

Error as_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const nb::python_error& error) {
    return {error.matches(PyExc_MemoryError) ? Code::out_of_memory : Code::invalid_argument,
            unless_shutting_down([&] { return nb::str(error.value()); }).c_str()};
  } catch (const std::bad_alloc&) {
    return {Code::out_of_memory, "there is no memory for a copy of a strided array"};
  } catch (const std::exception& error) {
    return {Code::invalid_argument, error.what()};
  }
}

std::chrono::milliseconds duration_of(const char* name, nb::handle seconds, bool may_be_zero) {
  constexpr double kLongest = 1e15;
  double value = 0;
  const nb::object number =
      nb::hasattr(seconds, "total_seconds") ? seconds.attr("total_seconds")() : nb::borrow(seconds);
  const bool is_valid = nb::try_cast(number, value) && (may_be_zero ? value >= 0 : value > 0);
  if (!is_valid) {
    reject(std::string(name) + " is " + nb::repr(seconds).c_str() +
           ", and must be a positive number of seconds");
  }
  const double millis = std::ceil(value * 1000);
  return millis < kLongest ? std::chrono::milliseconds(std::llround(millis)) : no_timeout;
}

int int_of(const char* name, nb::handle value) {
  int number = 0;
  if (PyIndex_Check(value.ptr()) == 0 || !nb::try_cast(value, number))
    reject(std::string(name) + " must be an integer of at most 32 bits");
  return number;
}

Options options_of(const nb::dict& given, Options base) {
  base.interrupted = &Signals::poll;
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string_view>(key);
    if (name == "timeout" && value.is_none()) continue;
    if (name == "timeout") {
      base.timeout = duration_of("timeout", value);
    } else if (name == "warn_after") {
      base.warn_after = duration_of("warn_after", value);
    } else if (name == "algorithm") {
      base.algorithm = enum_of("algorithm", value, Algorithm::inlined_two_shot);
    } else if (name == "backend") {
      base.backend = nb::str(value).c_str();
    } else if (name == "device") {
      base.device = int_of("device", value);
    } else if (name == "reproducible") {
      base.reproducible = is_true(value);
    } else if (name == "vendor_above") {
      if (!nb::try_cast(value, base.vendor_above)) reject("vendor_above must be a number of bytes");
    } else if (name == "multimem") {
      base.multimem = is_true(value);
    } else if (name == "blocking_communicators") {
      base.blocking_communicators = is_true(value);
    } else if (name == "share_on_split") {
      base.share_on_split = is_true(value);
    } else if (name == "name") {
      if (!nb::try_cast(value, base.name)) reject("the name must be a str");
    } else if (name == "job_ranks") {
      base.job_ranks.clear();
      for (const nb::handle rank : value) base.job_ranks.push_back(int_of("a job rank", rank));
    } else if (name == "max_channels") {
      base.max_channels = int_of("max_channels", value);
    } else {
      reject("there is no option '" + std::string(name) + "'. See unisono.Options");
    }
  }
  return base;
}

}  // namespace unisono::python

NB_MODULE(_core, module) {
  using namespace unisono::python;
  // JAX's communicators are meant to outlive the interpreter.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const unisono::Error& error) {
      const nb::object exception = exception_of(error);
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    }
  });
  module.attr("version") = unisono::version();
  module.def("signal_state", [] { return static_cast<void*>(Signals::state()); });
  module.def("set_main_thread", &Signals::set_main_thread);
  module.def("end_callbacks", &Visit::end_all);
  module.def("forget_callbacks", &Visit::forget_all);
  bind_future(module);
  bind_stores(module);
  bind_groups(module);
}
