// 16 dense rows of a matrix, at any alignment, from global memory to a warp's registers.
#pragma once

#include "blocks.cuh"

namespace fusedops::mlp {

// A chunk of a row is 16 bytes for each of four lanes.
constexpr int kChunkBytes = 64;

template <typename T>
__device__ constexpr int chunks_of(int cols) {
  return unsigned(cols * sizeof(T) + kChunkBytes - 1) / kChunkBytes;
}

// A lane holds one quarter of each chunk of one pair of rows. mma.sync fixes which. For FFMA, neighbouring lanes take
// the same quarter, which halves the cost of reading the activations.
template <typename T>
struct Share {
  static constexpr int kQuarterStride = sizeof(T) == 2 ? 1 : 2;  // in lanes

  int quarter = lane_index() / kQuarterStride % 4;
  int pair = lane_index() / (4 * kQuarterStride) * kQuarterStride + lane_index() % kQuarterStride;
};

// As many as the registers hold.
constexpr int kChunks = 8;
using Chunks = uint32_t[kChunks][2][4];

// Loads 2 or 4 bytes to a word, or leaves it as it is. load_if() would widen 2 bytes at once, and so wait for them.
template <int kBytes>
__device__ __forceinline__ void load_bits_if(bool wanted, const char* source, uint32_t& word) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global.u%3 %0, [%1];\n}"
               : "+r"(word)
               : "l"(source), "r"(int{wanted}), "n"(8 * kBytes));
}

// Starts to load the lane's share of `count` chunks of the 16 rows from `first_row` on. Past the last column it gets
// zeros, and past the last row that row again.
template <typename T>
__device__ __forceinline__ void load_chunks(Chunks& chunks, int first_chunk, int count, const View& view, Rows rows,
                                            int first_row, Share<T> share) {
  const int first_byte = first_chunk * kChunkBytes + 16 * share.quarter,
            bytes_left = view.cols * sizeof(T) - first_byte;
  const char* sources[2];
  unrolled<2>([&](int r) {
    const int64_t row = rows.first + min(first_row + 2 * share.pair + r, rows.count - 1);
    sources[r] = view.data + row * view.row_stride + first_byte;
  });
  // Piece `i` of the lane's quarter of chunk `c` of row `r`.
  const auto load = [&](auto type, int c, int r, int i) {
    using Piece = decltype(type);
    const int byte = c * kChunkBytes + i * sizeof(Piece);
    return byte < bytes_left ? *reinterpret_cast<const Piece*>(sources[r] + byte) : Piece{};
  };
  if (view.piece_bytes == 16) {
    unrolled<kChunks>(count, [&](int c) {
      unrolled<2>([&](int r) { reinterpret_cast<uint4&>(chunks[c][r]) = load(uint4{}, c, r, 0); });
    });
  } else if (sizeof(T) == 4 || view.piece_bytes == 4) {
    unrolled<kChunks>(count,
                      [&](int c) { unrolled<8>([&](int i) { chunks[c][i % 2][i / 2] = load(0u, c, i % 2, i / 2); }); });
  } else {
    // Joining 16-bit values waits for them, so two chunks are asked for first.
    unrolled<kChunks / 2>(ceil_div(count, 2), [&](int both) {
      constexpr int kTogether = 2;
      uint32_t values[kTogether][2][8] = {};
      unrolled<kTogether>(count - 2 * both, [&](int c) {
        unrolled<16>([&](int i) {
          const int byte = (2 * both + c) * kChunkBytes + i / 2 * 2;
          load_bits_if<2>(byte < bytes_left, sources[i % 2] + byte, values[c][i % 2][i / 2]);
        });
      });
      unrolled<8 * kTogether>([&](int i) {
        const uint32_t* pair = values[i / 8][i / 4 % 2] + i % 4 * 2;
        chunks[2 * both + i / 8][i / 4 % 2][i % 4] = __byte_perm(pair[0], pair[1], 0x5410);
      });
    });
  }
}

}  // namespace fusedops::mlp
