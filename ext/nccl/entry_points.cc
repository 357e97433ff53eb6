// The functions of NCCL that the layer must see. All others are NCCL's own, and work on its own
// communicators, which are what the program holds.
//
// Linking the C++ library or OpenSSL here would load the system's copies into every program of the
// job, ahead of its own.
#include <dlfcn.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "layer.hpp"

using unisono::nccl::Dlsym;
using unisono::nccl::Kind;
using unisono::nccl::Layer;

namespace {

Dlsym libc_dlsym() {
#if defined(__x86_64__)
  return reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
#else
  return reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17"));
#endif
}

// Without the layer no call could reach NCCL, so a broken install ends the process.
const Layer& layer() {
  static const Layer* opened = nullptr;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    void* library = dlopen("libunisono_nccl_layer.so", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      std::fprintf(stderr, "unisono nccl: %s\n", dlerror());
      std::_Exit(1);
    }
    opened = reinterpret_cast<decltype(&unisono_open_nccl_layer)>(
        libc_dlsym()(library, "unisono_open_nccl_layer"))(libc_dlsym());
  });
  if (opened == nullptr) std::_Exit(1);
  return *opened;
}

// Ours of that name, if there is one, and `library` has it from the NCCL that the layer calls.
[[gnu::noinline]] void* find_entry_point(void* library, const char* name) {
  const auto find_in = [&](const char* file) {
    void* loaded = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    void* found = loaded != nullptr ? libc_dlsym()(loaded, name) : nullptr;
    if (loaded != nullptr) dlclose(loaded);
    return found;
  };
  void* ours = find_in("libunisono_nccl.so");
  void* nccls = find_in("libnccl.so.2");
  return libc_dlsym()(library, name) == nccls && nccls != nullptr ? ours : nullptr;
}

}  // namespace

// vLLM, XLA and CuPy open NCCL and look its functions up, which preloading alone would miss. The
// tail call lets libc see the real caller, on whom RTLD_NEXT depends.
extern "C" [[gnu::visibility("default")]] void* dlsym(void* handle, const char* name) noexcept {
  if (handle != RTLD_NEXT && handle != RTLD_DEFAULT && std::strncmp(name, "nccl", 4) == 0) {
    if (void* ours = find_entry_point(handle, name)) return ours;
  }
  return libc_dlsym()(handle, name);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) { return layer().get_unique_id(uniqueId); }

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return layer().init({comm, nranks, rank, &commId, 1, nullptr});
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return layer().init({comm, nranks, rank, &commId, 1, config});
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId* commIds, ncclConfig_t* config) {
  return layer().init({newcomm, nranks, myrank, commIds, nId, config});
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  return layer().init_all(comm, ndev, devlist);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  return layer().split(comm, color, key, newcomm, config);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return layer().destroy(comm); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return layer().abort(comm); }
ncclResult_t ncclCommFinalize(ncclComm_t comm) { return layer().finalize(comm); }

ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags) {
  return layer().revoke(comm, revokeFlags);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                            ncclComm_t* newcomm, ncclConfig_t* config, int shrinkFlags) {
  return layer().shrink(comm, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return layer().get_async_error(comm, asyncError);
}

const char* ncclGetLastError(ncclComm_t comm) { return layer().get_last_error(comm); }

ncclResult_t ncclGroupStart() { return layer().start_group(); }
ncclResult_t ncclGroupEnd() { return layer().end_group(nullptr); }

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo) {
  return simInfo != nullptr ? layer().end_group(simInfo) : ncclInvalidArgument;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return layer().destroy_op(op, comm);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return layer().enqueue(
      {Kind::all_reduce, sendbuff, recvbuff, count, datatype, op, 0, comm, stream});
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return layer().enqueue(
      {Kind::reduce, sendbuff, recvbuff, count, datatype, op, root, comm, stream});
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return layer().enqueue(
      {Kind::reduce_scatter, sendbuff, recvbuff, recvcount, datatype, op, 0, comm, stream});
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return layer().enqueue(
      {Kind::all_gather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0, comm, stream});
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return layer().enqueue(
      {Kind::all_to_all, sendbuff, recvbuff, count, datatype, ncclSum, 0, comm, stream});
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return layer().enqueue(
      {Kind::broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream});
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return layer().enqueue(
      {Kind::broadcast, buff, buff, count, datatype, ncclSum, root, comm, stream});
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return layer().enqueue(
      {Kind::gather, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream});
}

ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
  return layer().enqueue(
      {Kind::scatter, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream});
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return layer().enqueue(
      {Kind::send, sendbuff, nullptr, count, datatype, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return layer().enqueue(
      {Kind::receive, nullptr, recvbuff, count, datatype, ncclSum, peer, comm, stream});
}
