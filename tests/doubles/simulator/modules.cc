// The simulated driver's modules and launches. From a fatbin, the simulator runs the PTX that the
// machine code for the simulated GPU was assembled from.
#include <cstdio>
#include <cstring>
#include <list>
#include <regex>
#include <sstream>

#include "driver.hpp"
#include "ptx/grid.hpp"
#include "ptx/thread.hpp"

using namespace simulator;

struct CUfunc_st {
  const ptx::Kernel* kernel;
  CUcontext context;
  unsigned most_shared_bytes = 48 << 10;
};

struct CUmod_st {
  const std::map<std::string, ptx::Kernel>& kernels;
  CUcontext context;
  std::list<CUfunc_st> functions = {};
};

namespace {

std::mutex modules_mutex;
std::list<CUmod_st> modules;
// Parsed modules, by their PTX text. Never freed, because the race check's records point into them.
auto& programs = *new std::map<std::string, std::map<std::string, ptx::Kernel>, std::less<>>();

// The newest PTX in an image that this GPU can run, or nothing. A fatbin must not be compressed.
std::string_view find_ptx(const char* image) {
  uint64_t fatbin_bytes = 0;
  if (std::strncmp(image, "\x50\xed\x55\xba", 4) == 0) std::memcpy(&fatbin_bytes, image + 8, 8);
  const std::string_view all(image, fatbin_bytes != 0 ? fatbin_bytes + 16 : std::strlen(image));
  constexpr std::string_view kTarget = "\n.target sm_";
  std::string_view best;
  unsigned newest = 0;
  for (size_t at = all.find(kTarget); at != std::string_view::npos;
       at = all.find(kTarget, at + 1)) {
    const unsigned target = std::strtoul(&all[at + kTarget.size()], nullptr, 10);
    if (target <= newest || target > architecture()) continue;
    newest = target;
    best = &all[all.rfind(".version", at)];
  }
  return best;
}

std::string mutate(std::string_view text, const std::string& mutation) {
  const size_t arrow = mutation.find("=>");
  const std::regex pattern(mutation.substr(0, arrow));
  std::istringstream lines{std::string(text)};
  std::string result;
  for (std::string line; std::getline(lines, line);)
    result += std::regex_replace(line, pattern, mutation.substr(arrow + 2)) + '\n';
  return result;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE_NO_CAPTURE();
  std::string_view text = find_ptx(static_cast<const char*>(image));
  if (has_defect("cuda_12") && text.starts_with(".version 9"))
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  if (text.empty()) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  std::string mutant;
  if (const char* mutation = std::getenv("SIMULATOR_MUTATION"))
    text = mutant = mutate(text, mutation);

  const std::scoped_lock lock(modules_mutex);
  auto program = programs.find(text);
  if (program == programs.end()) {
    program = programs.try_emplace(std::string(text)).first;
    try {
      program->second = ptx::parse(program->first);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "Simulator: cannot run this PTX: %s\n", error.what());
      return programs.erase(program), CUDA_ERROR_INVALID_PTX;
    }
  }
  return *module = &modules.emplace_back(program->second, current_context()), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
  REQUIRE_NO_CAPTURE();
  const std::scoped_lock lock(modules_mutex);
  return modules.remove_if([&](const CUmod_st& module) { return &module == hmod; }) == 1
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  const auto kernel = hmod->kernels.find(name);
  if (kernel == hmod->kernels.end()) return CUDA_ERROR_NOT_FOUND;
  return *hfunc = &hmod->functions.emplace_back(&kernel->second, hmod->context), CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
  if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0 || value > 227 << 10)
    return CUDA_ERROR_INVALID_VALUE;
  return hfunc->most_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* numBlocks, CUfunction func,
                                                     int /*blockSize*/, size_t dynamicSMemSize) {
  return *numBlocks = dynamicSMemSize <= func->most_shared_bytes ? 1 : 0, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void** kernelParams,
                        void** /*extra*/) {
  CUcontext context = current_context();
  if (f->context != context) return CUDA_ERROR_INVALID_HANDLE;
  if (sharedMemBytes > f->most_shared_bytes || gridDimX == 0 || blockDimX == 0 || blockDimX > 1024)
    return CUDA_ERROR_INVALID_VALUE;
  if (gridDimY * gridDimZ * blockDimY * blockDimZ != 1 || gridDimX >= ptx::ThreadId::kAll)
    return CUDA_ERROR_NOT_SUPPORTED;
  ptx::Launch launch{f->kernel, gridDimX,        blockDimX,         sharedMemBytes,
                     {},        context->device, multiprocessors(), has_defect("dropped_writes")};
  for (const auto& [offset, bytes] : f->kernel->parameters) {
    launch.parameters.resize(offset + bytes);
    std::memcpy(&launch.parameters[offset], *kernelParams++, bytes);
  }
  const unsigned seed = (setting("SIMULATOR_SEED", 0) * kDevices) + context->device;
  return enqueue(hStream, [launch, context, seed] {
    thread_local std::mt19937 random(seed);
    if (!context->crashed && !ptx::run_grid(launch, random)) context->crashed = true;
  });
}

void simulator_take_traffic(unsigned* trips, unsigned long long* bytes) {
  const std::scoped_lock lock(machine_mutex());
  ptx::LinkUse& traffic = ptx::traffic;
  *trips = traffic.end - traffic.start;
  *bytes = traffic.bytes;
  // Restart the clock after the arrival of any store that no thread has read yet.
  traffic = {traffic.end + 1, traffic.end + 1, 0};
}
