// The rest of what PyTorch and nccl-tests link against. Their arguments do not matter.
#include <cstdio>

#define UNSIMULATED(name)                                            \
  extern "C" [[gnu::visibility("default")]] int name() {             \
    std::fputs("NCCL double: " #name " is not simulated\n", stderr); \
    return 5; /* ncclInvalidUsage */                                 \
  }

UNSIMULATED(ncclCommMemStats)
UNSIMULATED(ncclCommQueryProperties)
UNSIMULATED(ncclCommResume)
UNSIMULATED(ncclCommShrink)
UNSIMULATED(ncclCommSuspend)
UNSIMULATED(ncclDevCommCreate)
UNSIMULATED(ncclDevCommDestroy)
UNSIMULATED(ncclGetLsaMultimemDevicePointer)
UNSIMULATED(ncclGetPeerDevicePointer)
UNSIMULATED(ncclGroupSimulateEnd)
UNSIMULATED(ncclPutSignal)
UNSIMULATED(ncclSignal)
UNSIMULATED(ncclTeamLsa)
UNSIMULATED(ncclTeamWorld)
UNSIMULATED(ncclWaitSignal)
