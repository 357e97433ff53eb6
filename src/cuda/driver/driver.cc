#include "cuda/driver/driver.hpp"

#include <dlfcn.h>

#include "base/errors.hpp"

namespace unisono::internal {
namespace {

std::string name_result(const Driver& functions, CUresult result) {
  const char* name = nullptr;
  functions.cuGetErrorName(result, &name);
  return name != nullptr ? name : fmt::format("error {}", static_cast<int>(result));
}

// The library stays loaded for good.
Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error(Code::unsupported,
                fmt::format("the NVIDIA driver is not installed: {}", dlerror()));
  }
  const auto find = [&](const char* name) {
    if (void* symbol = dlsym(library, name)) return symbol;
    throw Error(Code::unsupported, fmt::format("the NVIDIA driver is too old: it has no {}", name));
  };
  Driver functions{};
#define UNISONO_QUOTE(name) #name
#define UNISONO_LOAD(name) \
  functions.name = reinterpret_cast<decltype(functions.name)>(find(UNISONO_QUOTE(name)));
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

Device Device::open(int ordinal) {
  Device device{};
  const CUresult found = driver().cuDeviceGet(&device.handle, ordinal);
  if (found == CUDA_ERROR_INVALID_DEVICE) reject("this process sees no GPU {}", ordinal);
  check_cuda(found, "cuDeviceGet");
  UNISONO_CUDA(cuDevicePrimaryCtxRetain, &device.context, device.handle);
  return device;
}

// It fails only if the driver has shut down, and has then released everything itself.
Resources::~Resources() {
  caught([&] {
    const InContext in_context(device_);
    for (; !releases_.empty(); releases_.pop_back()) releases_.back()();
  });
}

}  // namespace unisono::internal
