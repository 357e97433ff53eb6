// A stand-in for libnvidia-ml.so.1. NVLink joins all its GPUs, unless the defect no_nvlink is set.
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

#include <array>

#include "simulator/driver.hpp"

using simulator::has_defect;

struct nvmlDevice_st {};

namespace {

std::array<nvmlDevice_st, simulator::kDevices> devices;
std::atomic<bool> started;

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  if (has_defect("no_nvml")) return NVML_ERROR_DRIVER_NOT_LOADED;
  return started = true, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* pciBusId, nvmlDevice_t* device) {
  if (!started) return NVML_ERROR_UNINITIALIZED;
  return *device = &devices.at(std::strtoul(pciBusId + sizeof("0000"), nullptr, 16)), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device1, nvmlDevice_t device2,
                                    nvmlGpuP2PCapsIndex_t p2pIndex, nvmlGpuP2PStatus_t* p2pStatus) {
  if (device1 == device2) return NVML_ERROR_INVALID_ARGUMENT;
  const bool lacks = has_defect("no_peer_access") ||
                     (p2pIndex == NVML_P2P_CAPS_INDEX_NVLINK && has_defect("no_nvlink"));
  return *p2pStatus = lacks ? NVML_P2P_STATUS_NOT_SUPPORTED : NVML_P2P_STATUS_OK, NVML_SUCCESS;
}
