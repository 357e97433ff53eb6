// What the preloaded entry points ask of the layer behind them.
#pragma once

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

namespace unisono::nccl {

// As cuda::VendorCall::Kind, whose header needs exceptions.
enum class Kind {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  broadcast,
  gather,
  scatter,
  send,
  receive
};

using Dlsym = void* (*)(void* library, const char* name);

// The arguments of a collective, a send or a receive.
struct Call {
  Kind kind;
  const void* in;
  void* out;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer;  // or the root
  ncclComm_t comm;
  cudaStream_t stream;
};

// The arguments of one rank's init, in any of its forms.
struct Init {
  ncclComm_t* comm;
  int size;
  int rank;
  ncclUniqueId* ids;
  int id_count;
  ncclConfig_t* config;
};

// Each is as NCCL's function of the like name.
struct Layer {
  ncclResult_t (*get_unique_id)(ncclUniqueId* id);
  ncclResult_t (*init)(const Init& init);
  ncclResult_t (*init_all)(ncclComm_t* comms, int count, const int* devices);
  ncclResult_t (*split)(ncclComm_t parent, int color, int key, ncclComm_t* comm,
                        ncclConfig_t* config);
  ncclResult_t (*destroy)(ncclComm_t comm);
  ncclResult_t (*abort)(ncclComm_t comm);
  ncclResult_t (*revoke)(ncclComm_t comm, int flags);
  ncclResult_t (*shrink)(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                         ncclConfig_t* config, int flags);
  ncclResult_t (*finalize)(ncclComm_t comm);
  ncclResult_t (*get_async_error)(ncclComm_t comm, ncclResult_t* state);
  const char* (*get_last_error)(ncclComm_t comm);
  ncclResult_t (*enqueue)(const Call& call);
  ncclResult_t (*destroy_op)(ncclRedOp_t op, ncclComm_t comm);
  ncclResult_t (*start_group)();
  // With `simulation`, as ncclGroupSimulateEnd.
  ncclResult_t (*end_group)(ncclSimInfo_t* simulation);
};

}  // namespace unisono::nccl

// `dlsym` is libc's own. Returns null, and says why, if there is no NCCL.
extern "C" [[gnu::visibility("default")]] const unisono::nccl::Layer* unisono_open_nccl_layer(
    unisono::nccl::Dlsym dlsym);
