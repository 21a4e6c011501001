// The sizes of a portable kernel, and where a stage's values lie in shared memory.
#pragma once

#include <algorithm>

#include "../job.h"
#include "../kernel_table.h"
#include "../ptx.cuh"

namespace fusedops::portable {

// The threads that share stages are a block, or in a small kernel each of its warps. They form slices, and each slice
// covers the whole tile with its share of K, which keeps small tiles busy.
template <typename Element, int kIndex>
struct Shape {
  using T = Element;
  static constexpr KernelSpec kSpec = kKernels[kIndex];
  static constexpr int kPipelines = is_small(kSpec) ? kSpec.buffers : 1;  // of a block
  static constexpr int kRows = kSpec.rows, kCols = kSpec.cols, kBlockK = kSpec.k_bytes / kPipelines / sizeof(T);
  static constexpr int kStages = kSpec.stages, kThreads = 32 * kSpec.buffers / kPipelines,
                       kKSlices = kSpec.consumers / kPipelines;
  static constexpr int kSliceThreads = kThreads / kKSlices, kBlocksPerSm = blocks_per_sm(kSpec);
  static constexpr int kABytes = kRows * kBlockK * sizeof(T), kBBytes = kCols * kBlockK * sizeof(T);
  static constexpr bool kReadsUnaligned = reads_unaligned(kSpec);
  static constexpr bool kTf32 = kSpec.family == Family::kPortableTf32 || kSpec.family == Family::kSmallTf32;

  // The slices' accumulators meet in shared memory, in place of the stages. The largest tiles take two passes.
  static constexpr int kPassRows =
      kRows * kCols * sizeof(float) < kStages * (kABytes + kBBytes) ? kRows : std::min(kRows, 64);
  using Sums = float[kKSlices][kPassRows][kCols + 8];

  static __device__ uint32_t thread() { return kPipelines > 1 ? threadIdx.x % kThreads : threadIdx.x; }
  static __device__ int k_slice() { return kKSlices > 1 ? thread() / kSliceThreads : 0; }
};

struct Nothing {};

// The values of K that a tile's blocks cover.
struct KRange {
  int64_t first;
  int in_last_block;
};

// An operand's part of a stage keeps the orientation that it has in global memory: it is lines along the dense axis,
// cut into slabs of at most 128 bytes and swizzled against bank conflicts.
template <typename S, int kExtent, bool kColDense>
struct StageLayout {
  static constexpr int kElementBytes = sizeof(typename S::T);
  static constexpr int kLines = kColDense ? S::kBlockK : kExtent;
  static constexpr int kLineBytes = (kColDense ? kExtent : S::kBlockK) * kElementBytes,
                       kPitch = std::min(kLineBytes, 128);

  static __device__ constexpr uint32_t offset(uint32_t row, uint32_t k) {
    const uint32_t line = kColDense ? k : row, byte = (kColDense ? row : k) * kElementBytes;
    const uint32_t plain = (byte / kPitch * kLines + line) * kPitch + byte % kPitch;
    // ldmatrix takes 16 bytes from each of eight lines. It cannot transpose TF32, which takes 32 from each of four.
    return plain ^ (S::kTf32 && kColDense ? plain >> 2 & 0x60 : plain >> 3 & kPitch - 16);
  }

  // Moves an offset on by a row and a k that share no bit with its own. With constants, that is at most one XOR.
  static __device__ constexpr uint32_t moved(uint32_t start, uint32_t row, uint32_t k) {
    constexpr uint32_t kSwizzled = 0x70;
    return (start ^ offset(row, k) & kSwizzled) + (offset(row, k) & ~kSwizzled);
  }
};

// Calls `body` with whether the operand's columns are dense, as a compile-time tag.
template <typename Body>
__device__ __forceinline__ void with_orientation(const Operand& operand, Body body) {
  is_col_dense(operand.layout) ? body(std::true_type{}) : body(std::false_type{});
}

template <bool kColDense, typename Body>
__device__ __forceinline__ void with_orientation(std::bool_constant<kColDense> known, Body body) {
  body(known);
}

template <typename Body>
__device__ __forceinline__ void with_orientations(const Job& job, Body body) {
  with_orientation(job.a, [&](auto a) { with_orientation(job.b, [&](auto b) { body(a, b); }); });
}

}  // namespace fusedops::portable
