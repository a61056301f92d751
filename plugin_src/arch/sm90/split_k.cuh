// The split-K reduction of a thread block cluster, through distributed shared memory.
//
// Each block accumulates a part of K. A block that finishes outputs has an inbox with a slot for the partial
// accumulators of each other block, and an mbarrier that counts the bytes that arrive. Every thread of the cluster
// calls `open` first. Then come either `wait_until_open` and `reduce_to_first`, or `scatter`, `reduce` and `close`.
// With one block, or off Hopper, nothing is exchanged.
#pragma once

#include "common/device.cuh"
#if PIPELINE_HOPPER
#include "arch/sm90/instructions.cuh"
#endif

namespace pipeline {

// The shared memory of an inbox and of the mbarrier after it.
constexpr size_t inbox_bytes(int splits, size_t slot_bytes) { return splits > 1 ? (splits - 1) * slot_bytes + 8 : 0; }

template <int kMaxSplits>
struct SplitK {
  int count, rank, slot_bytes;
  uint8_t* inbox;  // at the same 16-byte aligned offset in every block

  // Adds to `acc` what every other block has sent for it. A slot is a matrix [rows, kPitch], and each four values of
  // `acc` lie at `column` of one of its rows, from `row` on.
  template <int kPitch, class Accumulator, int N>
  __device__ void reduce(Accumulator (&acc)[N], int rows, int row, int column) const {
    const auto* received = reinterpret_cast<Accumulator(*)[kPitch]>(inbox);
#pragma unroll(kMaxSplits - 1)
    for (int slot = 0; slot < count - 1; ++slot) {
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const auto part = load<4>(&received[slot * rows + row + i / 4][column]);
#pragma unroll
        for (int e = 0; e < 4; ++e) acc[i + e] += part[e];
      }
    }
  }

#if PIPELINE_HOPPER && defined(__CUDA_ARCH_FEAT_SM90_ALL)
  __device__ void open() const {
    if (count == 1) return;
    if (threadIdx.x == 0) {
      delivered().init(1);
      delivered().arrive_and_expect_tx((count - 1) * slot_bytes);
      cutlass::arch::fence_barrier_init();
    }
    cute::cluster_arrive_relaxed();
  }
  __device__ void wait_until_open() const {
    if (count > 1) cute::cluster_wait();
  }

  // Sends one warpgroup's accumulators from registers to block 0, which adds them to its own. The others may then exit.
  template <class Accumulator, int N>
  __device__ void reduce_to_first(Accumulator (&acc)[N]) const {
    constexpr int kPitch = 128 * 4;
    const int column = threadIdx.x % 128 * 4;
    if (rank == 0) {
      delivered().wait(0);
      return reduce<kPitch>(acc, N / 4, 0, column);
    }
    Accumulator* own_slot = reinterpret_cast<Accumulator*>(at(rank - 1));
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const Vec<Accumulator, 4> part{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
      const uint4 words = reinterpret_cast<const uint4&>(part);
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                   :
                   : "r"(remote(own_slot + i / 4 * kPitch + column, 0)), "r"(remote(&delivered(), 0)), "r"(words.x),
                     "r"(words.y), "r"(words.z), "r"(words.w)
                   : "memory");
    }
  }

  // Sends share i of the accumulators that the block has staged in shared memory to block i, and waits for the inbox to
  // fill. For large tiles, bulk copies are faster than stores from the threads.
  __device__ void scatter(const uint8_t* staged) const {
    if (count > 1) cute::tma_store_fence();
    __syncthreads();
    if (count == 1) return;
    cute::cluster_wait();  // for `open`
    if (const int slot = threadIdx.x / 32; threadIdx.x % 32 == 0 && slot < count - 1) {
      const int to = (rank + 1 + slot) & (count - 1);
      asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   :
                   : "r"(remote(at(slot), to)), "r"(shared_address(staged + to * slot_bytes)), "r"(slot_bytes),
                     "r"(remote(&delivered(), to))
                   : "memory");
    }
    __syncwarp();
    delivered().wait(0);
    cute::cluster_arrive_relaxed();
  }
  // After `scatter`, a block's shared memory must stay until the others have what it sent.
  __device__ void close() const {
    __syncwarp();
    if (count > 1) cute::cluster_wait();
  }

 private:
  __device__ uint8_t* at(int slot) const { return inbox + slot * slot_bytes; }
  __device__ Barrier& delivered() const { return *reinterpret_cast<Barrier*>(at(count - 1)); }
  __device__ static uint32_t remote(const void* own, int block) {
    return cute::set_block_rank(shared_address(own), block);
  }
#else
  __device__ void open() const {}
  template <class Accumulators>
  __device__ void reduce_to_first(Accumulators&) const {}
  __device__ void scatter(const uint8_t*) const { __syncthreads(); }
  __device__ void close() const {}
#endif
};

}  // namespace pipeline
