// The two matrix products of attention, as one warp computes them for kStrips strips of 16 queries. Operands are rows
// in shared memory, kPitch elements apart, and results are accumulator fragments (see arch/sm80/mma.cuh).
#pragma once

#include "arch/sm80/mma.cuh"

namespace pipeline {

// On tensor cores, for 16-bit types. The queries stay in registers.
template <class T, int kStrips, int kKeys, int kDepth, int kValueDepth, int kPitch>
struct MmaProducts {
  uint32_t q[kStrips][kDepth / 16][4];

  __device__ explicit MmaProducts(const T* queries) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int d = 0; d < kDepth / 16; ++d) {
        ldmatrix(q[s][d], queries + (16 * s + lane % 16) * kPitch + 16 * d + lane / 16 * 8);
      }
    }
  }

  // scores += q . keys^T
  __device__ void score(float (&scores)[kStrips][kKeys / 8][4], const T* keys) const {
    const int lane = threadIdx.x % 32;
    const T* row = keys + (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 8;
#pragma unroll
    for (int d = 0; d < kDepth / 16; ++d) {
#pragma unroll
      for (int j = 0; j < kKeys / 8; j += 2) {
        uint32_t b[4];
        ldmatrix(b, row + 8 * j * kPitch + 16 * d);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          mma<T>(scores[s][j], q[s][d], b[0], b[1]);
          mma<T>(scores[s][j + 1], q[s][d], b[2], b[3]);
        }
      }
    }
  }

  // acc += weights . values
  __device__ void mix(float (&acc)[kStrips][kValueDepth / 8][4], const float (&weights)[kStrips][kKeys / 8][4],
                      const T* values) const {
    const int lane = threadIdx.x % 32;
    const T* row = values + lane % 16 * kPitch + lane / 16 * 8;
#pragma unroll
    for (int j = 0; j < kKeys / 8; j += 2) {
      uint32_t a[kStrips][4];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[s][i] = pack<T>(weights[s][j + i / 2][i % 2 * 2], weights[s][j + i / 2][i % 2 * 2 + 1]);
        }
      }
#pragma unroll
      for (int d = 0; d < kValueDepth / 8; d += 2) {
        uint32_t b[4];
        ldmatrix<true>(b, row + 8 * j * kPitch + 8 * d);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          mma<T>(acc[s][d], a[s], b[0], b[1]);
          mma<T>(acc[s][d + 1], a[s], b[2], b[3]);
        }
      }
    }
  }
};

// On the ordinary cores, for float32. Loads from shared memory bound its speed.
template <class T, int kStrips, int kKeys, int kDepth, int kValueDepth, int kPitch>
struct SimtProducts {
  const T* queries;

  __device__ explicit SimtProducts(const T* queries) : queries(queries) {}

  __device__ void score(float (&scores)[kStrips][kKeys / 8][4], const T* keys) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 2
    for (int d = 0; d < kDepth; d += 4) {
      Vec<float, 4> q[2 * kStrips];
#pragma unroll
      for (int r = 0; r < 2 * kStrips; ++r) q[r] = load<4>(queries + (8 * r + lane / 4) * kPitch + d);
#pragma unroll
      for (int c = 0; c < kKeys / 4; ++c) {
        const auto k = load<4>(keys + (c / 2 * 8 + lane % 4 * 2 + c % 2) * kPitch + d);
#pragma unroll
        for (int r = 0; r < 2 * kStrips; ++r) {
#pragma unroll
          for (int e = 0; e < 4; ++e) scores[r / 2][c / 2][r % 2 * 2 + c % 2] += q[r][e] * k[e];
        }
      }
    }
  }

  __device__ void mix(float (&acc)[kStrips][kValueDepth / 8][4], const float (&weights)[kStrips][kKeys / 8][4],
                      const T* values) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {  // the lane, of the four in a row, whose keys these are
#pragma unroll
      for (int c = 0; c < kKeys / 4; ++c) {
        float weight[2 * kStrips];
#pragma unroll
        for (int r = 0; r < 2 * kStrips; ++r) {
          weight[r] = __shfl_sync(~0u, weights[r / 2][c / 2][r % 2 * 2 + c % 2], owner, 4);
        }
#pragma unroll
        for (int d = 0; d < kValueDepth / 8; ++d) {
          const auto v = load<2>(values + (c / 2 * 8 + owner * 2 + c % 2) * kPitch + 8 * d + lane % 4 * 2);
#pragma unroll
          for (int i = 0; i < 4 * kStrips; ++i) acc[i / 4][d][i % 4] += weight[i / 2] * v[i % 2];
        }
      }
    }
  }
};

}  // namespace pipeline
