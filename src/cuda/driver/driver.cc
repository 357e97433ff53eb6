// Loads the CUDA driver, and wraps its errors, streams and events.
#include "cuda/driver/driver.hpp"

#include <unisono/options.hpp>

#include "core/errors.hpp"
#include "cuda/platform.hpp"
#include "os/library.hpp"

namespace unisono::internal {
namespace {

std::string name_result(const Driver& functions, CUresult result) {
  const char* name = nullptr;
  functions.cuGetErrorName(result, &name);
  return name != nullptr ? name : fmt::format("error {}", static_cast<int>(result));
}

template <class... Arguments>
void load(const Library& library, CUresult (*&function)(Arguments...), std::string_view name) {
  const std::string symbol(name.substr(0, name.rfind("_v1")));
  if (caught([&] { library.find(function, symbol.c_str()); }))
    function = [](Arguments... /*ignored*/) { return CUDA_ERROR_NOT_SUPPORTED; };
}

[[noreturn]] void reject_device(std::string_view what, int actual, const Device& device) {
  reject(
      "{} is on GPU {}, but this rank drives GPU {}. Make that GPU current before you connect, "
      "or set Options::device",
      what, actual, device.handle);
}

Driver load_driver() {
  const Library library("the NVIDIA driver", "libcuda.so.1", "GPUs need it");
  Driver functions{};
#define UNISONO_QUOTE(name) #name
#define UNISONO_LOAD(name) load(library, functions.name, UNISONO_QUOTE(name));
  UNISONO_DRIVER_FUNCTIONS(UNISONO_LOAD)
#undef UNISONO_LOAD
#undef UNISONO_QUOTE
  if (const CUresult result = functions.cuInit(0); result != CUDA_SUCCESS) {
    throw Error(Code::unsupported,
                "the NVIDIA driver does not start: " + name_result(functions, result));
  }
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver functions = load_driver();
  return functions;
}

int driver_version() {
  int version = 0;
  UNISONO_CUDA(cuDriverGetVersion, &version);
  return version;
}

int current_gpu() {
  CUdevice device = 0;
  return caught([&] { UNISONO_CUDA(cuCtxGetDevice, &device); }) ? 0 : device;
}

void require_on(const Device& device, CUstream stream) {
  Device owner = device;
  UNISONO_CUDA(cuStreamGetCtx, stream, &owner.context);
  if (owner.context == device.context) return;
  const ScopedCudaContext in_context(owner);
  UNISONO_CUDA(cuCtxGetDevice, &owner.handle);
  if (owner.handle != device.handle) reject_device("the stream", owner.handle, device);
}

void require_on(const Device& device, ConstBuffer buffer) {
  if (buffer.count() == 0) return;
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  int type = 0;
  int is_managed = 0;
  int owner = 0;
  std::array<void*, 3> values{&type, &is_managed, &owner};
  UNISONO_CUDA(cuPointerGetAttributes, names.size(), names.data(), values.data(),
               reinterpret_cast<CUdeviceptr>(buffer.data()));
  if (type == CU_MEMORYTYPE_DEVICE && is_managed == 0 && owner != device.handle)
    reject_device("a buffer", owner, device);
}

void check_cuda(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_DEINITIALIZED) has_driver_ended = true;
  const Code code = result == CUDA_ERROR_OUT_OF_MEMORY   ? Code::out_of_memory
                    : result == CUDA_ERROR_NOT_SUPPORTED ? Code::unsupported
                                                         : Code::system;
  throw Error(code, fmt::format("{} gave {}", function, name_result(driver(), result)));
}

void copy_on(CUstream stream, ConstBytes from, void* to) {
  if (from.empty() || from.data() == to) return;
  UNISONO_CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to),
               reinterpret_cast<CUdeviceptr>(from.data()), from.size(), stream);
}

void clear_on(CUstream stream, Bytes bytes) {
  if (bytes.empty()) return;
  UNISONO_CUDA(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(bytes.data()), 0, bytes.size(),
               stream);
}

CUstream create_stream(Resources& owner) {
  CUstream stream = nullptr;
  UNISONO_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  owner.release_with(driver().cuStreamDestroy, stream);
  return stream;
}

CUevent create_event(Resources& owner) {
  CUevent event = nullptr;
  UNISONO_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  owner.release_with(driver().cuEventDestroy, event);
  return event;
}

bool has_passed(CUevent event) {
  const CUresult result = driver().cuEventQuery(event);
  if (result != CUDA_ERROR_NOT_READY) check_cuda(result, "its GPU has failed: cuEventQuery");
  return result == CUDA_SUCCESS;
}

Error unreachable(int rank, std::string_view why) {
  return {Code::unsupported, fmt::format("its GPU cannot reach that of rank {}: {}", rank, why)};
}

CUdevice Device::find(int ordinal) {
  CUdevice handle = 0;
  const CUresult found =
      driver().cuDeviceGet(&handle, ordinal == current_device ? current_gpu() : ordinal);
  if (found == CUDA_ERROR_INVALID_DEVICE) reject("this process sees no GPU {}", ordinal);
  check_cuda(found, "cuDeviceGet");
  return handle;
}

Device Device::open(int ordinal) {
  Device device{find(ordinal), nullptr};
  UNISONO_CUDA(cuDevicePrimaryCtxRetain, &device.context, device.handle);
  return device;
}

// Errors are ignored: they occur only after the driver has shut down and released everything
// itself.
void Resources::release() noexcept {
  if (releases_.empty()) return;
  caught([&] {
    const ScopedCudaContext in_context(device_);
    for (; !releases_.empty(); releases_.pop_back()) releases_.back()();
  });
}

}  // namespace unisono::internal
