// The instructions on multicast addresses, of sm_90 and later. Compiled for the host, these three
// are only declared, and whoever does that defines them.
#pragma once

#include "cuda/kernels/pack.cuh"

namespace unisono::cuda::kernels {

#if !defined(__CUDACC__)

Pack multimem_load_reduce(DType dtype, Op op, const Pack* address);
void multimem_store(Pack* address, Pack value);
void fence_aliases();

#elif __CUDA_ARCH__ < 900

// No such device can set up multicast, so nothing gets here.
__device__ inline Pack multimem_load_reduce(DType, Op, const Pack*) { return __trap(), Pack(); }
__device__ inline void multimem_store(Pack*, Pack) { __trap(); }
__device__ inline void fence_aliases() {}

#else

// One instruction covers a pack of floats up to 32 bits. Other types take one for each element.
#define UNISONO_LOAD_4(FORM, CONSTRAINT, PARTS)                                             \
  asm volatile("multimem.ld_reduce.relaxed.sys.global." FORM " {%0, %1, %2, %3}, [%4];"     \
               : CONSTRAINT(PARTS.at[0]), CONSTRAINT(PARTS.at[1]), CONSTRAINT(PARTS.at[2]), \
                 CONSTRAINT(PARTS.at[3])                                                    \
               : "l"(global)                                                                \
               : "memory");                                                                 \
  return reinterpret<Pack>(PARTS)
#define UNISONO_LOAD_EACH(FORM, CONSTRAINT, PARTS)                          \
  _Pragma("unroll") for (unsigned i = 0; i < PARTS.kCount; ++i) {           \
    asm volatile("multimem.ld_reduce.relaxed.sys.global." FORM " %0, [%1];" \
                 : CONSTRAINT(PARTS.at[i])                                  \
                 : "l"(global + i * sizeof(PARTS.at[0]))                    \
                 : "memory");                                               \
  }                                                                         \
  return reinterpret<Pack>(PARTS)

// For the pairs that is_supported() gives to multimem. Booleans must be 0 or 1.
__device__ __forceinline__ Pack multimem_load_reduce(DType dtype, Op op, const Pack* address) {
  const size_t global = __cvta_generic_to_global(address);
  Lanes<uint32_t> words;
  Lanes<uint64_t> longs;
  Lanes<float> floats;
  Lanes<double> doubles;
  // clang-format off
  switch (dtype) {
    case DType::f16:
      if (op == Op::min) { UNISONO_LOAD_4("min.v4.f16x2", "=r", words); }
      if (op == Op::max) { UNISONO_LOAD_4("max.v4.f16x2", "=r", words); }
      UNISONO_LOAD_4("add.acc::f32.v4.f16x2", "=r", words);
    case DType::bf16:
      if (op == Op::min) { UNISONO_LOAD_4("min.v4.bf16x2", "=r", words); }
      if (op == Op::max) { UNISONO_LOAD_4("max.v4.bf16x2", "=r", words); }
      UNISONO_LOAD_4("add.acc::f32.v4.bf16x2", "=r", words);
    case DType::f32:
      UNISONO_LOAD_4("add.v4.f32", "=f", floats);
    case DType::f64:
      UNISONO_LOAD_EACH("add.f64", "=d", doubles);
    case DType::i32:
      if (op == Op::min) { UNISONO_LOAD_EACH("min.s32", "=r", words); }
      if (op == Op::max) { UNISONO_LOAD_EACH("max.s32", "=r", words); }
      UNISONO_LOAD_EACH("add.u32", "=r", words);
    case DType::i64:
      if (op == Op::min) { UNISONO_LOAD_EACH("min.s64", "=l", longs); }
      if (op == Op::max) { UNISONO_LOAD_EACH("max.s64", "=l", longs); }
      UNISONO_LOAD_EACH("add.u64", "=l", longs);
    default:
      if (op == Op::sum || op == Op::max) { UNISONO_LOAD_EACH("or.b64", "=l", longs); }
      UNISONO_LOAD_EACH("and.b64", "=l", longs);
  }
  // clang-format on
}

#undef UNISONO_LOAD_4
#undef UNISONO_LOAD_EACH

__device__ __forceinline__ void multimem_store(Pack* address, Pack value) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(address)), "r"(value.x), "r"(value.y), "r"(value.z),
                 "r"(value.w)
               : "memory");
}

// Orders accesses to one memory through its own address and through the multicast one.
__device__ __forceinline__ void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

#endif

}  // namespace unisono::cuda::kernels
