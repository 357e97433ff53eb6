// Loads our kernels and a caller's, and launches them.
#include "cuda/driver/launch.hpp"

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "core/errors.hpp"
#include "cuda/support.hpp"
#include "os/process.hpp"

// From fatbin.cc.
extern "C" const char unisono_fatbin[];  // NOLINT(modernize-avoid-c-arrays)

namespace unisono {
namespace internal {
namespace {

// cuModuleGetFunction forces each kernel to load now, so that no launch has to load one. The module
// is never unloaded: it is freed with its CUDA context.
KernelTable load_table() {
  CUmodule module = nullptr;
  const CUresult loaded = driver().cuModuleLoadData(&module, unisono_fatbin);
  if (const int version = driver_version();
      loaded != CUDA_SUCCESS && version / 1000 < CUDA_VERSION / 1000) {
    throw Error(
        Code::unsupported,
        fmt::format("the driver is for CUDA {}.{}, and this build's kernels need {}. Update "
                    "it, or build with an older toolkit",
                    version / 1000, version % 1000 / 10, CUDA_VERSION / 1000));
  }
  if (loaded == CUDA_ERROR_NO_BINARY_FOR_GPU)
    throw Error(Code::unsupported, "this build has no kernels for so old a GPU");
  check_cuda(loaded, "cuModuleLoadData");
  constexpr std::array kNames{std::pair(Algorithm::one_shot, "unisono_one_shot"),
                              std::pair(Algorithm::two_shot, "unisono_two_shot"),
                              std::pair(Algorithm::multimem, "unisono_multimem"),
                              std::pair(Algorithm::inlined, "unisono_packets"),
                              std::pair(Algorithm::direct, "unisono_direct"),
                              std::pair(Algorithm::inlined_two_shot, "unisono_two_shot_packets")};
  static_assert(kNames.size() == kKernels.size());
  KernelTable table;
  for (const auto& [algorithm, name] : kNames)
    UNISONO_CUDA(cuModuleGetFunction, &table.at(index_of_kernel(algorithm)), module, name);
  return table;
}

}  // namespace

const KernelTable& load_kernel_table() {
  struct Loaded {
    std::mutex mutex;
    std::map<unsigned long long, KernelTable> by_context;  // ids, unlike handles, are never reused
  };
  unsigned long long context = 0;
  const CUresult found = driver().cuCtxGetId(nullptr, &context);
  if (found == CUDA_ERROR_INVALID_CONTEXT)
    reject("this thread has no current CUDA context. Call cudaSetDevice first");
  check_cuda(found, "cuCtxGetId");

  auto& loaded = per_process<Loaded>();
  std::unique_lock lock(loaded.mutex);
  if (const auto table = loaded.by_context.find(context); table != loaded.by_context.end())
    return table->second;
  // Load without the lock. Loading may wait for this device's running kernels, which may wait for a
  // launch on another device, which needs the lock.
  lock.unlock();
  const KernelTable table = load_table();
  lock.lock();
  return loaded.by_context.emplace(context, table).first->second;
}

void launch_kernel(CUfunction kernel, cuda::LaunchDimensions dimensions, unsigned shared_bytes,
                   cuda::Stream stream, const void* argument) {
  void* parameter = const_cast<void*>(argument);
  UNISONO_CUDA(cuLaunchKernel, kernel, dimensions.blocks, 1, 1, dimensions.threads, 1, 1,
               shared_bytes, static_cast<CUstream>(stream), &parameter, nullptr);
}

CUfunction load_custom_kernel(const cuda::CustomKernel& kernel, unsigned multiprocessors,
                              Resources& owner) {
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  const auto cause = caught([&] {
    UNISONO_CUDA(cuModuleLoadData, &module, kernel.ptx.c_str());
    owner.release_with(driver().cuModuleUnload, module);
    UNISONO_CUDA(cuModuleGetFunction, &function, module, kernel.name.c_str());
    // A kernel must opt in to more than 48 KiB of dynamic shared memory.
    UNISONO_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 static_cast<int>(kernel.shared_bytes));
  });
  if (cause)
    reject("cannot load the kernel '{}' with {} bytes of shared memory: {}", kernel.name,
           kernel.shared_bytes, cause->what());

  const auto [blocks, threads] = kernel.dimensions;
  int each = 0;
  UNISONO_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &each, function,
               static_cast<int>(threads), kernel.shared_bytes);
  if (blocks > each * multiprocessors) {
    throw Error(Code::unsupported,
                fmt::format("the kernel '{}' has {} blocks, which must all be resident to wait for "
                            "their peers, and a rank has room for {}",
                            kernel.name, blocks, each * multiprocessors));
  }
  return function;
}

}  // namespace internal

void cuda::load_kernels() { internal::load_kernel_table(); }

void cuda::run_all_reduce(Stream stream, LaunchDimensions dimensions, Strategy strategy,
                          const AllReduceArguments& arguments) {
  using namespace internal;
  check_dimensions(dimensions);
  check_arguments(strategy, arguments);
  const Call call =
      all_reduce_call({arguments.in, arguments.count, arguments.dtype},
                      {arguments.out, arguments.count, arguments.dtype}, arguments.op, {});
  static std::atomic<uint32_t> launches{0};
  auto all = kernel_arguments(arguments, call, algorithm_of(strategy), dimensions.blocks);
  all.claim = (++launches * 2) + 1;
  launch_kernel(load_kernel_table()[static_cast<size_t>(strategy)], dimensions, 0, stream, &all);
}

}  // namespace unisono
