// Loads NCCL, checks its version, and turns its results into errors.
#include "cuda/nccl/library.hpp"

#include "core/errors.hpp"
#include "cuda/driver/driver.hpp"
#include "os/library.hpp"

namespace unisono::internal::nccl {
namespace {

Functions load() {
  int cuda = CUDA_VERSION;
  caught([&] { cuda = driver_version(); });
  const Library file("NCCL", "libnccl.so.2",
                     fmt::format("Install it, as with: pip install nvidia-nccl-cu{}", cuda / 1000),
                     "nvidia/nccl/lib");
  Functions functions{};
#define UNISONO_FIND(name) file.find(functions.name, #name)
  UNISONO_FIND(ncclGetVersion);
  int& version = functions.version;
  functions.ncclGetVersion(&version);
  const int unit = version < 10000 ? 1000 : 10000;
  functions.title =
      fmt::format("NCCL {}.{}.{}", version / unit, version % unit / 100, version % 100);
  if (version < kOldestVersion)
    throw Error(Code::unsupported, functions.title + " is too old. Install 2.18 or later");
  if (version < kOldestNonBlocking) functions.title += " (blocking mode only)";
  UNISONO_FIND(ncclGetUniqueId);
  UNISONO_FIND(ncclCommInitRankConfig);
  UNISONO_FIND(ncclCommSplit);
  UNISONO_FIND(ncclCommGetAsyncError);
  UNISONO_FIND(ncclCommDestroy);
  UNISONO_FIND(ncclCommAbort);
  UNISONO_FIND(ncclGetErrorString);
  UNISONO_FIND(ncclGetLastError);
  UNISONO_FIND(ncclGroupStart);
  UNISONO_FIND(ncclGroupEnd);
  UNISONO_FIND(ncclAllReduce);
  UNISONO_FIND(ncclReduce);
  UNISONO_FIND(ncclReduceScatter);
  UNISONO_FIND(ncclAllGather);
  UNISONO_FIND(ncclBroadcast);
  UNISONO_FIND(ncclSend);
  UNISONO_FIND(ncclRecv);
  if (version >= 21900) {
    UNISONO_FIND(ncclMemAlloc);
    UNISONO_FIND(ncclMemFree);
    UNISONO_FIND(ncclCommRegister);
    UNISONO_FIND(ncclCommDeregister);
  }
  if (version >= 22700) {
    UNISONO_FIND(ncclCommWindowRegister);
    UNISONO_FIND(ncclCommWindowDeregister);
  }
#undef UNISONO_FIND
  return functions;
}

}  // namespace

const Functions& library() {
  static const Functions functions = load();
  return functions;
}

bool check(Result result, const char* function) {
  if (result == Result::success || result == Result::in_progress) return result == Result::success;
  // ncclInvalidUsage is one way in which NCCL rejects a machine, as when two ranks share a GPU.
  throw Error(result == Result::invalid_usage ? Code::unsupported : Code::system,
              fmt::format("{}: {} ({})", function, library().ncclGetErrorString(result),
                          library().ncclGetLastError(nullptr)));
}

}  // namespace unisono::internal::nccl
