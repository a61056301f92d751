// Warp-level tensor-core instructions (mma.sync, ldmatrix) and cp.async. They run on sm_80 and later, and have
// fallbacks for sm_75.
//
// In a fragment, lane l holds rows l / 4 and l / 4 + 8, at columns 2 * (l % 4) and the next.
#pragma once

#include "common/device.cuh"

namespace pipeline {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// d (16 x 8) += a (16 x 16) * b (16 x 8)
template <class T>
__device__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PIPELINE_MMA(shape_and_types, operands)                                                \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, " operands ", {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ < 800
  PIPELINE_MMA("m16n8k8.row.col.f32.f16.f16.f32", "{%4, %5}, {%8}");
  PIPELINE_MMA("m16n8k8.row.col.f32.f16.f16.f32", "{%6, %7}, {%9}");
#else
  if constexpr (std::is_same_v<T, __half>) {
    PIPELINE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "{%4, %5, %6, %7}, {%8, %9}");
  } else {
    PIPELINE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "{%4, %5, %6, %7}, {%8, %9}");
  }
#endif
#undef PIPELINE_MMA
}

// Loads four 8 x 8 matrices from shared memory. Lane l points at row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ void ldmatrix(uint32_t (&to)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Starts a 16-byte copy from global to shared memory.
__device__ inline void copy_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace pipeline
