#include "array.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace unisono::python {
namespace {

// DLPack's type codes.
enum class Family : uint8_t {
  signed_int = 0,
  unsigned_int = 1,
  floating = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  f8e4m3fn = 10,
  f8e5m2 = 12,
};

std::optional<DType> dtype_in(Family family, size_t bytes) {
  using enum DType;
  static constexpr std::array<std::pair<Family, DType>, 17> kTypes{{
      {Family::boolean, boolean},
      {Family::signed_int, i8},
      {Family::signed_int, i16},
      {Family::signed_int, i32},
      {Family::signed_int, i64},
      {Family::unsigned_int, u8},
      {Family::unsigned_int, u16},
      {Family::unsigned_int, u32},
      {Family::unsigned_int, u64},
      {Family::f8e4m3fn, f8e4m3fn},
      {Family::f8e5m2, f8e5m2},
      {Family::bfloat, bf16},
      {Family::floating, f16},
      {Family::floating, f32},
      {Family::floating, f64},
      {Family::complex, c64},
      {Family::complex, c128},
  }};
  for (const auto& [known, dtype] : kTypes) {
    if (known == family && size_of(dtype) == bytes) return dtype;
  }
  return std::nullopt;
}

// `format` is a format of the `struct` module, or the name of a type of ml_dtypes.
std::optional<Family> family_of(std::string_view format) {
  if (format.starts_with('@') || format.starts_with('=') || format.starts_with('<'))
    format.remove_prefix(1);
  const auto is_among = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format[0]) != std::string_view::npos;
  };
  if (is_among("efd")) return Family::floating;
  if (is_among("bhilqn")) return Family::signed_int;
  if (is_among("BHILQNc")) return Family::unsigned_int;
  if (is_among("?")) return Family::boolean;
  if (format == "Zf" || format == "Zd") return Family::complex;
  if (format == "bfloat16") return Family::bfloat;
  if (format == "float8_e4m3fn") return Family::f8e4m3fn;
  if (format == "float8_e5m2") return Family::f8e5m2;
  return std::nullopt;
}

}  // namespace

Array::Array(nb::handle object, const char* role, Use use, std::optional<uintptr_t> stream)
    : role_(role), use_(use) {
  if (stream || !import_buffer(object)) import_dlpack(object, stream);
  begin_ = reinterpret_cast<uintptr_t>(buffer_.data());
  end_ = begin_ + buffer_.bytes();
  if (axes_.empty()) return;
  const Footprint memory = footprint();
  begin_ = memory.begin();
  end_ = memory.end();
  if (stream) refuse("is strided, and device memory must be contiguous");
  origin_ = static_cast<std::byte*>(buffer_.data());
  copy_ = std::make_unique_for_overwrite<std::byte[]>(buffer_.bytes());  // NOLINT(*-c-arrays)
  buffer_ = {copy_.get(), buffer_.count(), buffer_.dtype()};
  read_again();  // for an output too, since a call may leave it unwritten
}

Footprint Array::footprint() const {
  return {copy_ ? origin_ : buffer_.data(),
          axes_.empty() ? buffer_.bytes() : size_of(buffer_.dtype()), axes_};
}

bool Array::depends_on(const Array& other) const {
  if (!(copy_ || other.copy_) || !(is_written() || other.is_written())) return false;
  return begin_ < other.end_ && other.begin_ < end_;
}

void Array::read_again() const {
  if (!copy_) return;
  std::byte* next = copy_.get();
  walk(0, origin_, next,
       [](std::byte* own, std::byte* packed, size_t bytes) { std::memcpy(packed, own, bytes); });
}

void Array::refuse(const std::string& why, Code code) const {
  throw Error(code, std::string(role_) + " " + why);
}

DType Array::opaque_dtype_of(nb::handle object, std::string_view format) const {
  const nb::object name = call_python("unisono._arrays", "name_of_plain_type",
                                      nb::make_tuple(object, role_, use_ == Use::write));
  if (name.is_none()) {
    const std::string shown = nb::str(nb::getattr(object, "dtype", nb::cast(format))).c_str();
    refuse("has elements of the type " + shown + ", which Unisono lacks", Code::unsupported);
  }
  return opaque_dtype(nb::cast<std::string>(name));
}

bool Array::import_buffer(nb::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return false;
  Py_buffer& view = export_.view;
  // NumPy exports a single date or duration as bytes.
  const std::string_view type = Py_TYPE(object.ptr())->tp_name;
  bool is_named = type == "numpy.datetime64" || type == "numpy.timedelta64";
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    // NumPy has no format string for the types of ml_dtypes, and exports their memory only if no
    // format is requested.
    PyErr_Clear();
    if (!nb::hasattr(object, "dtype") ||
        PyObject_GetBuffer(object.ptr(), &view, PyBUF_STRIDES) != 0) {
      PyErr_Clear();
      return false;
    }
    is_named = true;
  }
  std::string name;
  if (is_named)
    name = unless_shutting_down([&] { return nb::str(nb::object(object.attr("dtype"))); }).c_str();
  const std::string_view format = !name.empty()            ? name.c_str()
                                  : view.format != nullptr ? view.format
                                                           : "B";
  const std::optional<Family> family = family_of(format);
  const std::optional<DType> dtype = family ? dtype_in(*family, view.itemsize) : std::nullopt;
  if (!dtype) width_ = view.itemsize;
  const DType given = dtype ? *dtype : opaque_dtype_of(object, format);
  if (use_ == Use::write && view.readonly != 0) refuse("is read-only");
  buffer_ = {view.buf, static_cast<size_t>(view.len / view.itemsize) * width_, given};
  if (view.shape == nullptr) return true;  // a scalar
  dimensions_ = {view.shape, static_cast<size_t>(view.ndim)};
  if (view.len == 0 || PyBuffer_IsContiguous(&view, 'C') != 0) return true;
  for (int axis = 0; axis < view.ndim; ++axis)
    axes_.push_back({static_cast<size_t>(view.shape[axis]), view.strides[axis]});
  if (width_ != 1) axes_.push_back({width_, 1});
  return true;
}

void Array::import_dlpack(nb::handle object, std::optional<uintptr_t> stream) {
  const auto capsule =
      call_python("unisono._arrays", "export_dlpack", nb::make_tuple(object, role_, stream));
  if (use_ == Use::write) {
    nb::ndarray<> writable;
    if (!nb::try_cast(capsule, writable, /*convert=*/false)) refuse("is read-only");
    tensor_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(capsule, tensor_, /*convert=*/false)) {
    refuse("gave a DLPack capsule that cannot be read");
  }
  const nb::dlpack::dtype type = tensor_.dtype();
  const std::optional<DType> dtype = type.lanes == 1 && type.bits % 8 == 0
                                         ? dtype_in(Family{type.code}, type.bits / 8)
                                         : std::nullopt;
  if (!dtype) refuse("has elements of a type that Unisono lacks", Code::unsupported);
  buffer_ = {const_cast<void*>(tensor_.data()), tensor_.size(), *dtype};
  dimensions_ = {tensor_.shape_ptr(), tensor_.ndim()};

  bool is_packed = true;
  for (int64_t axis = static_cast<int64_t>(tensor_.ndim()) - 1, span = 1; axis >= 0; --axis) {
    is_packed &= tensor_.shape(axis) == 1 || tensor_.stride(axis) == span;
    span *= static_cast<int64_t>(tensor_.shape(axis));
  }
  for (size_t axis = 0; !is_packed && tensor_.size() != 0 && axis < tensor_.ndim(); ++axis)
    axes_.push_back({tensor_.shape(axis), tensor_.stride(axis) * (type.bits / 8)});
}

template <class Copy>
void Array::walk(size_t axis, std::byte* own, std::byte*& packed, const Copy& copy) const {
  const auto element = static_cast<ptrdiff_t>(size_of(buffer_.dtype()));
  const bool is_row = axis + 1 == axes_.size() && axes_[axis].stride == element;
  if (axis == axes_.size() || is_row) {
    const size_t bytes = element * (is_row ? axes_[axis].length : 1);
    copy(own, packed, bytes);
    packed += bytes;
    return;
  }
  for (size_t index = 0; index < axes_[axis].length; ++index, own += axes_[axis].stride)
    walk(axis + 1, own, packed, copy);
}

void Array::write_back() const {
  if (!copy_ || use_ != Use::write) return;
  std::byte* next = copy_.get();
  walk(0, origin_, next,
       [](std::byte* own, std::byte* packed, size_t bytes) { std::memcpy(own, packed, bytes); });
}

void Arrays::check_outputs(bool may_be_tied) const {
  if (std::ranges::none_of(arrays_, &Array::is_copy)) return;
  std::vector<Footprint> outputs;
  for (const Array& array : arrays_) {
    if (array.is_written()) outputs.push_back(array.footprint());
  }
  const auto overlaps_itself = [](const Footprint& one) { return Footprint::any_overlap({one}); };
  if (may_be_tied ? std::ranges::any_of(outputs, overlaps_itself)
                  : Footprint::any_overlap(std::move(outputs)))
    reject("the output has several elements in one place, so one result would overwrite another");
}

Buffer Arrays::add(nb::handle object, const char* role, Array::Use use) {
  return object.is_none() ? Buffer() : arrays_.emplace_back(object, role, use, stream_).buffer();
}

Buffer Arrays::add_in_place(nb::handle object, const char* role, Array::Use use) {
  const Buffer buffer = add(object, role, use);
  if (!object.is_none() && arrays_.back().is_copy())
    reject(std::string(role) + " is strided, and must be a contiguous part of a symmetric array");
  return buffer;
}

std::vector<Buffer> Arrays::add_each(nb::handle list, const char* role, Array::Use use) {
  std::vector<Buffer> buffers;
  for (const nb::handle object : list) buffers.push_back(add(object, role, use));
  return buffers;
}

}  // namespace unisono::python
