// Loads the CUDA driver, and wraps its errors, streams and events.
#include "cuda/driver/driver.hpp"

#include "core/errors.hpp"
#include "os/library.hpp"

namespace unisono::internal {
namespace {

std::string name_result(const Driver& functions, CUresult result) {
  const char* name = nullptr;
  functions.cuGetErrorName(result, &name);
  return name != nullptr ? name : fmt::format("error {}", static_cast<int>(result));
}

Driver load_driver() {
  const Library library("the NVIDIA driver", "libcuda.so.1", "GPUs need it");
  Driver functions{};
#define UNISONO_QUOTE(name) #name
#define UNISONO_LOAD(name) library.find(functions.name, UNISONO_QUOTE(name));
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

void check_cuda(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? Code::out_of_memory : Code::system,
              fmt::format("{} gave {}", function, name_result(driver(), result)));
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
  const CUresult found = driver().cuDeviceGet(&handle, ordinal);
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
