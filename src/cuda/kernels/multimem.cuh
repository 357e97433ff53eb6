// The multimem instructions, which work on multicast addresses and need sm_90 or later.
#pragma once

#include "cuda/kernels/reduce.cuh"

namespace unisono::cuda::kernels {

#if __CUDA_ARCH__ < 900

// A GPU before sm_90 cannot set up multicast, so these are never called.
UNISONO_DEVICE void multimem_load_reduce(DType, Op, const Pack*, Batch&) { __trap(); }
UNISONO_DEVICE void multimem_store(Pack*, Pack) { __trap(); }
UNISONO_DEVICE void fence_aliases() {}

#else

// For floats of up to 32 bits, one instruction loads a whole pack. Other types take one instruction
// for each element.
#define UNISONO_LOAD_4(FORM, CONSTRAINT, T)                                                   \
  return batch.for_each([&](Pack& pack, unsigned, unsigned i) {                               \
    Lanes<T> parts;                                                                           \
    asm volatile("multimem.ld_reduce.relaxed.sys.global." FORM " {%0, %1, %2, %3}, [%4];"     \
                 : CONSTRAINT(parts.at[0]), CONSTRAINT(parts.at[1]), CONSTRAINT(parts.at[2]), \
                   CONSTRAINT(parts.at[3])                                                    \
                 : "l"(__cvta_generic_to_global(from + i))                                    \
                 : "memory");                                                                 \
    pack = reinterpret<Pack>(parts);                                                          \
  })
#define UNISONO_LOAD_EACH(FORM, CONSTRAINT, T)                                         \
  return batch.for_each([&](Pack& pack, unsigned, unsigned i) {                        \
    Lanes<T> parts;                                                                    \
    _Pragma("unroll") for (unsigned lane = 0; lane < kPackBytes / sizeof(T); ++lane) { \
      asm volatile("multimem.ld_reduce.relaxed.sys.global." FORM " %0, [%1];"          \
                   : CONSTRAINT(parts.at[lane])                                        \
                   : "l"(__cvta_generic_to_global(from + i) + (lane * sizeof(T)))      \
                   : "memory");                                                        \
    }                                                                                  \
    pack = reinterpret<Pack>(parts);                                                   \
  })

// Fills a batch of one source with the reduction of all ranks' memory. It takes the types and ops
// that is_supported() gives to multimem. Booleans must be 0 or 1.
UNISONO_DEVICE void multimem_load_reduce(DType dtype, Op op, const Pack* from, Batch& batch) {
  // clang-format off
  switch (dtype) {
    case DType::f16:
      if (op == Op::min) UNISONO_LOAD_4("min.v4.f16x2", "=r", uint32_t);
      if (op == Op::max) UNISONO_LOAD_4("max.v4.f16x2", "=r", uint32_t);
      UNISONO_LOAD_4("add.acc::f32.v4.f16x2", "=r", uint32_t);
    case DType::bf16:
      if (op == Op::min) UNISONO_LOAD_4("min.v4.bf16x2", "=r", uint32_t);
      if (op == Op::max) UNISONO_LOAD_4("max.v4.bf16x2", "=r", uint32_t);
      UNISONO_LOAD_4("add.acc::f32.v4.bf16x2", "=r", uint32_t);
    case DType::f32:
      UNISONO_LOAD_4("add.v4.f32", "=f", float);
    case DType::f64:
      UNISONO_LOAD_EACH("add.f64", "=d", double);
    case DType::i32:
      if (op == Op::min) UNISONO_LOAD_EACH("min.s32", "=r", uint32_t);
      if (op == Op::max) UNISONO_LOAD_EACH("max.s32", "=r", uint32_t);
      UNISONO_LOAD_EACH("add.u32", "=r", uint32_t);
    case DType::i64:
      if (op == Op::min) UNISONO_LOAD_EACH("min.s64", "=l", uint64_t);
      if (op == Op::max) UNISONO_LOAD_EACH("max.s64", "=l", uint64_t);
      UNISONO_LOAD_EACH("add.u64", "=l", uint64_t);
    default:
      if (op == Op::sum || op == Op::max) UNISONO_LOAD_EACH("or.b64", "=l", uint64_t);
      UNISONO_LOAD_EACH("and.b64", "=l", uint64_t);
  }
  // clang-format on
}

#undef UNISONO_LOAD_4
#undef UNISONO_LOAD_EACH

UNISONO_DEVICE void multimem_store(Pack* address, Pack value) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(address)), "r"(value.x), "r"(value.y), "r"(value.z),
                 "r"(value.w)
               : "memory");
}

// Orders accesses to the same memory through its unicast address and through its multicast address.
// One such fence anywhere on the chain of synchronisation between the two accesses is enough.
UNISONO_DEVICE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

#endif

}  // namespace unisono::cuda::kernels
