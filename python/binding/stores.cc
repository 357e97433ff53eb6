// The library's stores for Python, Python stores for the library, and clique ids.
#include "binding.hpp"

namespace unisono::python {
namespace {

nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }
std::string_view text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Releasing an object that the user's store returned may run the user's code.
struct Drop {
  void operator()(PyObject* object) const {
    unless_shutting_down([object] { Py_DecRef(object); });
  }
};
using Owned = std::unique_ptr<PyObject, Drop>;

// Clears the current exception. A signal handler can run inside any Python code, so an exception
// such as KeyboardInterrupt is saved, to be raised later.
void clear_exception() {
  if (PyErr_ExceptionMatches(PyExc_Exception) != 0) return PyErr_Clear();
  Signals::keep_current();
}

// Clears the current exception, and returns its repr, or failing that the name of its type.
PyObject* take_exception_as_text() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyObject* text = PyObject_Repr(value);
  if (text == nullptr || PyUnicode_AsUTF8(text) == nullptr) {
    clear_exception();
    Py_DecRef(text);
    text = PyUnicode_FromString(Py_TYPE(value)->tp_name);
  }
  PyErr_Restore(type, value, traceback);
  clear_exception();
  return text;
}

class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::handle store) : store_(share(store)) {}

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds timeout) override {
    const WithGil gil;
    call("set", key, bytes_of(value), seconds(timeout));
  }

  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) override {
    const WithGil gil;
    const Owned result = call("get", key, seconds(timeout));
    const nb::handle value(result.get());
    if (value.is_none()) return std::nullopt;
    if (!nb::isinstance<nb::bytes>(value)) reject("the store's get must return bytes or None");
    return std::string(text_of(nb::borrow<nb::bytes>(value)));
  }

 private:
  static double seconds(std::chrono::duration<double> time) { return time.count(); }

  // Runs a step of Python's C API that may execute the user's code.
  template <class Step>
  static Owned run(const Step& step) {
    return Owned(unless_shutting_down(step));
  }

  template <class... Args>
  Owned call(const char* method, const Args&... args) const {
    const nb::tuple arguments = nb::make_tuple(args...);
    if (const Owned function = run([&] { return PyObject_GetAttrString(store_->ptr(), method); })) {
      Owned result = run([&] { return PyObject_CallObject(function.get(), arguments.ptr()); });
      if (result) return result;
    }
    const bool timed_out = PyErr_ExceptionMatches(PyExc_TimeoutError) != 0;
    const Owned text = run(take_exception_as_text);
    if (!text) throw nb::python_error();
    throw Error(timed_out ? Code::timeout : Code::system,
                std::string("the store's ") + method + " raised " + PyUnicode_AsUTF8(text.get()));
  }

  std::shared_ptr<nb::object> store_;
};

// A wrapper, because nanobind would tie pointers to a directly bound Store to the GIL.
struct NativeStore {
  std::shared_ptr<Store> store;
};

}  // namespace

std::shared_ptr<Store> store_of(nb::handle store) {
  if (nb::isinstance<NativeStore>(store)) return nb::cast<NativeStore&>(store).store;
  if (!nb::hasattr(store, "set") || !nb::hasattr(store, "get")) {
    reject(std::string("a ") + Py_TYPE(store.ptr())->tp_name +
           " is neither a CliqueId nor a Store, which has set and get");
  }
  return std::make_shared<PythonStore>(store);
}

void bind_stores(nb::module_& module) {
  using namespace nb::literals;
  const auto timeout_of = [](double seconds) {
    return seconds > 0 ? duration_of("timeout", nb::float_(seconds)) : std::chrono::milliseconds(0);
  };
  nb::class_<NativeStore>(module, "NativeStore")
      .def(
          "set",
          [=](NativeStore& self, std::string_view key, const nb::bytes& value, double timeout) {
            const auto allowed = timeout_of(timeout);
            waiting([&, text = text_of(value)] { return self.store->set(key, text, allowed), 0; });
          },
          "key"_a, "value"_a, "timeout"_a)
      .def(
          "get",
          [=](NativeStore& self, std::string_view key, double timeout) {
            const auto allowed = timeout_of(timeout);
            const auto value = waiting([&] { return self.store->get(key, allowed); });
            return value ? std::optional(bytes_of(*value)) : std::nullopt;
          },
          "key"_a, "timeout"_a);
  module.def("memory_store", [] { return NativeStore{memory_store()}; });
  module.def("file_store",
             [](const nb::bytes& path) { return NativeStore{file_store(text_of(path))}; });
  module.def("tcp_store", [](std::string_view address, const std::string& token) {
    return NativeStore{tcp_store(address, token)};
  });
  module.def("prefixed_store", [](nb::handle store, const std::string& prefix) {
    return NativeStore{prefixed_store(store_of(store), prefix)};
  });
  nb::class_<TcpStoreServer>(module, "TcpStoreServer")
      .def(nb::init<std::string_view, std::string>())
      .def_prop_ro("address", &TcpStoreServer::address)
      .def_prop_ro("token", &TcpStoreServer::token);

  module.def("create_id", [](bool across_hosts) {
    return (across_hosts ? CliqueId::create_across_hosts() : CliqueId::create()).to_string();
  });
  module.def("check_id",
             [](std::string_view text) { return CliqueId::from_string(text).to_string(); });
}

}  // namespace unisono::python
