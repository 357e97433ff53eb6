// Making communicators. Each function here implements the Layer's of the same name.
#pragma once

#include "layer.hpp"

namespace unisono::nccl {

ncclResult_t get_unique_id(ncclUniqueId* id);
ncclResult_t init(const Init& init);
ncclResult_t init_all(ncclComm_t* comms, int count, const int* devices);
ncclResult_t split(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t* config);

}  // namespace unisono::nccl
