// A Python object's memory as a Buffer.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "../../ext/overlap.hpp"
#include "binding.hpp"

namespace unisono::python {

// Keeps a Python object's memory alive during a call. A strided object is packed into a contiguous
// copy, and any other is used in place. Needs the GIL.
class Array {
 public:
  enum class Use : bool { read, write };

  // With a `stream`, the object must be on a GPU.
  Array(nb::handle object, const char* role, Use use, std::optional<uintptr_t> stream);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  Buffer buffer() const { return buffer_; }
  std::span<const int64_t> dimensions() const { return dimensions_; }
  // How many of the buffer's elements make one of the object's. A type that the library lacks is
  // passed as bytes.
  size_t width() const { return width_; }
  bool is_copy() const { return copy_ != nullptr; }
  bool is_written() const { return use_ == Use::write && buffer_.count() != 0; }
  Footprint footprint() const;
  uintptr_t begin() const { return begin_; }
  uintptr_t end() const { return end_; }

  // Whether a packed copy could go stale: the two arrays may overlap, at least one is written, and
  // at least one is a copy.
  bool depends_on(const Array& other) const;

  // Refreshes the packed copy, if there is one, from the Python object.
  void read_again() const;
  // Writes an output's packed copy, if there is one, back to the Python object.
  void write_back() const;

 private:
  struct Export {
    Export() = default;
    Export(const Export&) = delete;
    Export& operator=(const Export&) = delete;
    ~Export() { PyBuffer_Release(&view); }

    Py_buffer view{};
  };

  bool import_buffer(nb::handle object);
  DType opaque_dtype_of(nb::handle object, std::string_view format) const;
  void import_dlpack(nb::handle object, std::optional<uintptr_t> stream);
  template <class Copy>
  void walk(size_t axis, std::byte* own, std::byte*& packed, const Copy& copy) const;
  [[noreturn]] void refuse(const std::string& why, Code code = Code::invalid_argument) const;

  const char* role_;
  Use use_;
  Export export_;
  nb::ndarray<nb::ro> tensor_;
  Buffer buffer_;
  size_t width_ = 1;
  std::span<const int64_t> dimensions_;
  std::vector<Axis> axes_;  // empty unless the object is strided
  std::byte* origin_ = nullptr;
  uintptr_t begin_ = 0;  // with `end_`, the bounds of the object's memory
  uintptr_t end_ = 0;
  std::unique_ptr<std::byte[]> copy_;  // NOLINT(modernize-avoid-c-arrays)
};

// The arrays of one call. None stands for an argument that this rank does not use.
class Arrays {
 public:
  explicit Arrays(std::optional<uintptr_t> stream = {}) : stream_(stream) {}
  Arrays(Arrays&&) = default;
  Arrays& operator=(Arrays&&) = default;

  Buffer add(nb::handle object, const char* role, Array::Use use);
  // Adds an array that must not be copied, such as symmetric memory.
  Buffer add_in_place(nb::handle object, const char* role, Array::Use use);
  std::vector<Buffer> add_each(nb::handle list, const char* role, Array::Use use);

  // Throws if two elements of the outputs share memory, where a packed copy would hide that.
  // With `may_be_tied`, only the elements within each must be distinct.
  void check_outputs(bool may_be_tied = false) const;
  const std::list<Array>& all() const { return arrays_; }
  void read_again() const {
    for (const Array& array : arrays_) array.read_again();
  }
  void write_back() const {
    for (const Array& array : arrays_) array.write_back();
  }

 private:
  std::optional<uintptr_t> stream_;
  std::list<Array> arrays_;
};

}  // namespace unisono::python
