// The NVSHMEM double's collectives. Each member writes to the other members' `dest` as soon as it
// arrives, because the specification makes the caller ensure that every `dest` is ready before any
// member calls.
#include <algorithm>
#include <cstring>
#include <vector>

#include "double.hpp"
#include "reference/reference.hpp"

using namespace nvshmem_double;
using unisono::DType;
using unisono::Op;

namespace {

int submit_to(const std::shared_ptr<Team>& team, CUstream stream,
              const std::function<void()>& work) {
  submit(stream, [=] {
    require(!team->destroyed, "a team is destroyed before its work starts");
    work();
    require(!team->destroyed, "a team is destroyed before its work ends");
  });
  // Unless NCCL is disabled, NVSHMEM hands a collective to a blocking NCCL communicator, whose call
  // can wait on the host for all members.
  CUstreamCaptureStatus capture{};
  cuStreamIsCapturing(stream, &capture);
  if (job.uses_nccl && capture == CU_STREAM_CAPTURE_STATUS_NONE) {
    require(!simulator::has_defect("nccl_async"), "NCCL has failed, so NVSHMEM exits");
    cuStreamSynchronize(stream);
  }
  return 0;
}

void require_disjoint(const Symmetric& a, const Symmetric& b, bool may_be_same) {
  require(a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset ||
              (may_be_same && a.offset == b.offset && a.bytes == b.bytes),
          "source and dest overlap");
}

int meet_on_stream(Kind kind, nvshmem_team_t handle, CUstream stream) {
  const auto team = find_team(handle);
  return submit_to(team, stream, [=] { team->meet({kind}); });
}

int exchange_on_stream(Kind kind, nvshmem_team_t handle, void* dest, const void* src, size_t bytes,
                       CUstream stream) {
  const auto team = find_team(handle);
  const size_t stride = kind == Kind::alltoall ? bytes : 0;
  const Symmetric to(dest, bytes * team->size);
  const Symmetric from(src, bytes + (stride * (team->size - 1)));
  require_disjoint(to, from, team->size == 1);
  return submit_to(team, stream, [=] {
    for (int i = 0; i < team->size; ++i) {
      std::memmove(to.on(team->states[i].pe) + (team->rank * bytes), from.on(job.pe) + (i * stride),
                   bytes);
    }
    team->meet({kind, {to.offset, from.offset, bytes}});
  });
}

// Each member reduces one slice of all sources, which no other member reads.
int reduce_on_stream(Kind kind, DType dtype, Op op, size_t width, nvshmem_team_t handle, void* dest,
                     const void* src, size_t count, CUstream stream) {
  const auto team = find_team(handle);
  const bool scatters = kind == Kind::reducescatter;
  const size_t total = scatters ? count * team->size : count;
  const Symmetric to(dest, count * width, width);
  const Symmetric from(src, total * width, width);
  require_disjoint(to, from, true);
  const size_t begin = total * team->rank / team->size * width;
  const size_t end = total * (team->rank + 1) / team->size * width;
  const Signature signature{
      kind, {to.offset, from.offset, count, static_cast<size_t>(dtype), static_cast<size_t>(op)}};
  return submit_to(team, stream, [=] {
    for (int i = 0; i < team->size && to.offset != from.offset; ++i)
      std::memset(to.on(team->states[i].pe), kJunk, to.bytes);
    team->meet(signature);
    std::vector<unisono::reference::Data> slices;
    for (int i = 0; i < team->size; ++i) {
      const std::byte* source = from.on(team->states[i].pe);
      slices.emplace_back(source + begin, source + end);
    }
    const unisono::reference::Data result = unisono::reference::reduce(dtype, op, slices);
    if (scatters) std::ranges::copy(result, to.on(job.pe));
    for (int i = 0; i < team->size && !scatters; ++i)
      std::ranges::copy(result, to.on(team->states[i].pe) + begin);
    team->meet(signature);
  });
}

}  // namespace

int nvshmemx_team_sync_on_stream(nvshmem_team_t team, cudaStream_t stream) {
  const Entry entry(Entry::own_device);
  return meet_on_stream(Kind::sync, team, stream);
}

int nvshmemx_barrier_on_stream(nvshmem_team_t team, cudaStream_t stream) {
  const Entry entry(Entry::own_device);
  return meet_on_stream(Kind::barrier, team, stream);
}

// A broadcast is no barrier: members wait only for the root.
int nvshmemx_broadcastmem_on_stream(nvshmem_team_t team, void* dest, const void* src, size_t nelem,
                                    int PE_root, cudaStream_t stream) {
  const Entry entry(Entry::own_device);
  const auto members = find_team(team);
  require(PE_root >= 0 && PE_root < members->size, "the root is not in the team");
  const Symmetric to(dest, nelem);
  const Symmetric from(src, nelem);
  require_disjoint(to, from, true);
  return submit_to(members, stream, [=] {
    for (int i = 0; i < members->size && members->rank == PE_root; ++i)
      std::memmove(to.on(members->states[i].pe), from.on(job.pe), nelem);
    members->meet({Kind::broadcast, {to.offset, from.offset, nelem, static_cast<size_t>(PE_root)}},
                  PE_root);
  });
}

int nvshmemx_fcollectmem_on_stream(nvshmem_team_t team, void* dest, const void* src, size_t nelem,
                                   cudaStream_t stream) {
  const Entry entry(Entry::own_device);
  return exchange_on_stream(Kind::fcollect, team, dest, src, nelem, stream);
}

int nvshmemx_alltoallmem_on_stream(nvshmem_team_t team, void* dest, const void* src, size_t nelem,
                                   cudaStream_t stream) {
  const Entry entry(Entry::own_device);
  return exchange_on_stream(Kind::alltoall, team, dest, src, nelem, stream);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define REDUCTION(prefix, kind, T, dtype, op)                                                      \
  int prefix##_##kind##_on_stream(nvshmem_team_t team, T* dest, const T* src, size_t nreduce,      \
                                  cudaStream_t stream) {                                           \
    const Entry entry(Entry::own_device);                                                          \
    return reduce_on_stream(Kind::kind, DType::dtype, Op::op, sizeof(T), team, dest, src, nreduce, \
                            stream);                                                               \
  }
// NOLINTEND(bugprone-macro-parentheses)

#define OPERATOR(prefix, T, dtype, op)    \
  REDUCTION(prefix, reduce, T, dtype, op) \
  REDUCTION(prefix, reducescatter, T, dtype, op)

#define NUMBER(name, T, dtype)                     \
  OPERATOR(nvshmemx_##name##_sum, T, dtype, sum)   \
  OPERATOR(nvshmemx_##name##_prod, T, dtype, prod) \
  OPERATOR(nvshmemx_##name##_min, T, dtype, min)   \
  OPERATOR(nvshmemx_##name##_max, T, dtype, max)

#define INTEGER(name, dtype)                                \
  NUMBER(name, name##_t, dtype)                             \
  OPERATOR(nvshmemx_##name##_and, name##_t, dtype, bit_and) \
  OPERATOR(nvshmemx_##name##_or, name##_t, dtype, bit_or)   \
  OPERATOR(nvshmemx_##name##_xor, name##_t, dtype, bit_xor)

INTEGER(int8, i8)
INTEGER(uint8, u8)
INTEGER(int16, i16)
INTEGER(uint16, u16)
INTEGER(int32, i32)
INTEGER(uint32, u32)
INTEGER(int64, i64)
INTEGER(uint64, u64)
NUMBER(half, half, f16)
NUMBER(bfloat16, __nv_bfloat16, bf16)
NUMBER(float, float, f32)
NUMBER(double, double, f64)
