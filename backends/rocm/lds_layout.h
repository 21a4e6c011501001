// Where an operand's tile lies in LDS, and which thread brings which part of it.
#pragma once

#include "../common/pack.cuh"

namespace fusedops::rocm {

// A tile has a 128-byte line of k for each row of a, or column of b. A chunk is 16 bytes of a line.
constexpr int kLineBytes = 128;
constexpr int kLineChunks = kLineBytes / kPackBytes;

template <typename T, int kCount>
using Lanes = T __attribute__((ext_vector_type(kCount)));

using Chunk = Lanes<uint32_t, 4>;

template <typename T>
constexpr int kTileDepth = kLineBytes / sizeof(T);

// Chunks are permuted within their line. The line's low bits spread a fragment's reads over all banks, and its next
// two bits do the same for transposing writes, where neighbouring threads are a pack's width of lines apart.
__host__ __device__ constexpr int lds_offset(int line, int byte) {
  return line * kLineBytes + (byte ^ ((line & 7) ^ (line >> 2 & 6)) * kPackBytes);
}

// A thread fetches four packs that lie side by side in memory, so two threads serve each line.
constexpr int kPacksPerThread = 4;
constexpr int kThreadsPerLine = kLineChunks / kPacksPerThread;

// The corner of a thread's four packs.
struct Share {
  int line, depth;
};

// Where k is dense, the packs are one chunk of four lines, and eight neighbouring threads read a whole line.
// Otherwise they are four values of k for a pack's width of lines, and four neighbouring threads read 64 bytes.
template <typename T>
__host__ __device__ constexpr Share share_of(int thread, bool k_dense) {
  constexpr int kWidth = kPackWidth<T>, kGroups = kTileDepth<T> / kPacksPerThread;
  if (k_dense) return {thread / kLineChunks * kPacksPerThread, thread % kLineChunks * kWidth};
  return {(thread / (4 * kGroups) * 4 + thread % 4) * kWidth, thread / 4 % kGroups * kPacksPerThread};
}

}  // namespace fusedops::rocm
