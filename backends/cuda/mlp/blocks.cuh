// Matrices in shared memory, and their way from and to global memory.
//
// Weights, inputs and results all lie in blocks of 16 rows of 128 bytes, swizzled as wgmma reads them. One warp moves
// one block at a time. Shared memory is named by 32-bit addresses, and every block starts on a multiple of 1024.
#pragma once

#include "../hopper/ptx.cuh"

namespace fusedops::mlp {

constexpr int kBlockRows = 16, kRowBytes = 128, kBlockBytes = kBlockRows * kRowBytes;

template <typename T>
constexpr int kBlockCols = kRowBytes / sizeof(T);

template <typename T>
__host__ __device__ constexpr int blocks_of(int cols) {
  return unsigned(cols + kBlockCols<T> - 1) / kBlockCols<T>;
}

// A matrix in global memory, but for its number of rows. Strides count bytes.
struct View {
  char* data;
  int64_t row_stride, col_stride;
  int cols;
  int16_t piece_bytes;  // 16 or 4 if each row is a whole number of such pieces, dense and aligned; else 0
  bool is_flat;         // see flat_if_faster()
};

// Columns [first, first + cols) of a matrix.
inline View view_of(const Matrix& matrix, int first, int cols) {
  const int size = size_of(matrix.dtype);
  const int64_t row_stride = matrix.row_stride * size, col_stride = matrix.col_stride * size;
  char* data = static_cast<char*>(matrix.data) + first * col_stride;
  const uintptr_t bits = matrix.col_stride == 1 ? reinterpret_cast<uintptr_t>(data) | row_stride | cols * size : 1;
  return {data, row_stride, col_stride, cols, int16_t(bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 0), false};
}

// The rows that a block covers. Past the end of a matrix, the count is 0 or less.
struct Rows {
  int64_t first;
  int count;
};

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % 32; }

// The same for a rare path. Nothing that is worked out from it can be moved out of a loop, to hold a register there.
__device__ __forceinline__ uint32_t fresh_lane_index() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Calls body(i) for 0 <= i < min(count, kMost), unrolled. The count is positive.
template <int kMost, int kIndex = 0, typename Body>
__device__ __forceinline__ void unrolled(int count, Body body) {
  body(kIndex);
  if constexpr (kIndex + 1 < kMost) {
    if (kIndex + 1 < count) unrolled<kMost, kIndex + 1>(count, body);
  }
}

template <int kCount, typename Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// Calls `body` with `count`, rounded up to a multiple of kStep but to no more than kMost, as a compile-time constant.
template <int kMost, int kStep = 1, typename Body>
__device__ __forceinline__ void with_count(int count, Body body) {
  if constexpr (kMost > kStep) {
    if (count <= kMost - kStep) return with_count<kMost - kStep, kStep>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

using hopper::swizzled;

// The place `rows` below another, and `bytes` to its right, where neither sum carries within a row's first 8 or 128.
__device__ __forceinline__ uint32_t moved(uint32_t place, uint32_t rows, uint32_t bytes) {
  return (place ^ (bytes ^ rows % 8 * 16)) + rows * kRowBytes;
}

// Copies 16 bytes, or zeros. This form of cp.async takes far fewer instructions than the one with a byte count.
__device__ __forceinline__ void cp_async_or_zero(uint32_t target, const void* source, bool is_wanted) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, skip;\n}" ::"r"(target),
      "l"(source), "r"(int{is_wanted})
      : "memory");
}

template <typename Value>
__device__ __forceinline__ Value& shared_at(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// The long way to fill blocks: a word at a time, with kTogether of each lane's words on their way at once.
template <typename T, int kTogether>
__device__ __forceinline__ void load_strided_blocks(uint32_t block, int pitch, const char* first, int64_t row_stride,
                                                    int64_t col_stride, int rows, int cols) {
  constexpr int kPerWord = 4 / sizeof(T);
  // Lanes run along the rows, or down them where those are short or lie closer together.
  const bool is_down = cols <= kBlockCols<T> / 2 || row_stride < col_stride;
  const int row_step = !is_down, word_step = 2 * is_down;
  const int64_t step = row_step * row_stride + word_step * kPerWord * col_stride;
#pragma unroll 1
  for (; cols > 0; cols -= kBlockCols<T>, first += kBlockCols<T> * col_stride, block += pitch) {
    const int lane = fresh_lane_index();
    int row = is_down ? lane % 16 : 0, word = is_down ? lane / 16 : lane;
    const char* source = first + row * row_stride + word * kPerWord * col_stride;
#pragma unroll 1
    for (int done = 0; done < kBlockBytes / 128; done += kTogether) {
      [[maybe_unused]] uint16_t pairs[kTogether][2];
      const auto place = [&](int i) { return block + swizzled(row + i * row_step, 4 * (word + i * word_step)); };
      unrolled<kTogether>([&](int i) {
        const int cols_left = row + i * row_step < rows ? cols - (word + i * word_step) * kPerWord : 0;
        if constexpr (kPerWord == 1) {
          cp_async<4>(&shared_at<char>(place(i)), source, cols_left > 0 ? 4 : 0);
        } else {
          pairs[i][0] = load_if(cols_left > 0, reinterpret_cast<const uint16_t*>(source));
          pairs[i][1] = load_if(cols_left > 1, reinterpret_cast<const uint16_t*>(source + col_stride));
        }
        source += step;
      });
      if constexpr (kPerWord == 2) {
        unrolled<kTogether>(
            [&](int i) { shared_at<uint32_t>(place(i)) = __byte_perm(pairs[i][0], pairs[i][1], 0x5410); });
      }
      row += kTogether * row_step, word += kTogether * word_step;
    }
  }
}

// Starts to copy rows of a view to blocks that lie `pitch` apart, with zeros where the matrix ends. They are ready
// after wait_for_blocks(). Single 16-bit values are waited for here, kTogether pairs at a time, which takes registers.
template <typename T, int kTogether>
__device__ __forceinline__ void load_blocks(uint32_t block, int pitch, const View& view, Rows rows) {
  const char* first = view.data + rows.first * view.row_stride;
  if (view.piece_bytes == 16) {
    const int row = lane_index() / 8, byte = lane_index() % 8 * 16;
    const char* source = first + row * view.row_stride + byte;
    block += swizzled(row, byte);
#pragma unroll 1
    for (int bytes_left = view.cols * sizeof(T);; bytes_left -= kRowBytes, block += pitch, source += kRowBytes) {
      const int rows_left = byte < bytes_left ? rows.count - row : 0;
#pragma unroll
      for (int r = 0; r < kBlockRows; r += 4) {
        cp_async_or_zero(moved(block, r, 0), source + r * view.row_stride, r < rows_left);
      }
      if (bytes_left <= kRowBytes) return;
    }
  }
  // Words are copied without waiting for them, so pairs of 16-bit values pass for words where they can.
  if (sizeof(T) == 4 || view.piece_bytes == 4) {
    const int64_t word_stride = sizeof(T) == 4 ? view.col_stride : 4;
    load_strided_blocks<float, 4>(block, pitch, first, view.row_stride, word_stride, rows.count,
                                  view.cols * sizeof(T) / 4);
  } else {
    load_strided_blocks<T, kTogether>(block, pitch, first, view.row_stride, view.col_stride, rows.count, view.cols);
  }
}

// The rows of a dense matrix need not start on 16 bytes, but each 16 of them do, and can be copied as they lie.
template <typename T>
View flat_if_faster(View view) {
  const bool is_dense =
      (view.cols == 1 || view.col_stride == sizeof(T)) && view.row_stride == view.cols * int{sizeof(T)};
  view.is_flat = view.piece_bytes != 16 && is_dense && reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
  return view;
}

// Fewer than 16 rows may end within a piece of 16 bytes, and the matrix with them.
__device__ __forceinline__ bool is_flat(const View& view, Rows rows) {
  return view.is_flat && rows.count == kBlockRows;
}

template <typename T>
__device__ __forceinline__ void load_flat(uint32_t target, const View& view, int64_t first_row) {
  const int row_bytes = view.cols * sizeof(T);
  const char* first = view.data + first_row * row_bytes;
#pragma unroll 1
  for (int byte = 16 * lane_index(); byte < kBlockRows * row_bytes; byte += 16 * 32) {
    cp_async<16>(&shared_at<char>(target + byte), first + byte, 16);
  }
}

__device__ __forceinline__ void wait_for_blocks() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();
}

// The long way to empty a block, in pieces of 2 or 4 bytes.
template <typename Piece>
__device__ __forceinline__ void store_unaligned_block(uint32_t block, Piece* first, int row_stride, int rows,
                                                      int cols) {
#pragma unroll 1
  for (int col = fresh_lane_index(); col < cols; col += 32) {
#pragma unroll 1
    for (int row = 0; row < rows; row += 4) {
      Piece pieces[4];
      unrolled<4>([&](int r) { pieces[r] = shared_at<Piece>(block + swizzled(row + r, col * sizeof(Piece))); });
      unrolled<4>([&](int r) { store_bits_if(row + r < rows, first + ((row + r) * row_stride + col), pieces[r]); });
    }
  }
}

// Copies a block to the columns from `first_col` on of a dense matrix of `cols` columns, which starts on 16 bytes.
template <typename T>
__device__ __forceinline__ void store_block(uint32_t block, T* matrix, int cols, int first_col, Rows rows) {
  constexpr int kPerVector = 16 / sizeof(T);
  T* first = matrix + rows.first * cols + first_col;
  __syncwarp();
  if (cols % kPerVector == 0) {
    const int row = lane_index() / 8, col = lane_index() % 8 * kPerVector;
    const uint32_t place = block + swizzled(row, col * sizeof(T));
    const int rows_left = first_col + col < cols ? rows.count - row : 0;
    uint4 vectors[kBlockRows / 4];
#pragma unroll
    for (int r = 0; r < kBlockRows; r += 4) vectors[r / 4] = shared_at<uint4>(moved(place, r, 0));
#pragma unroll
    for (int r = 0; r < kBlockRows; r += 4) {
      store_bits_if(r < rows_left, first + ((row + r) * cols + col), vectors[r / 4]);
    }
  } else if (const int count = min(cols - first_col, kBlockCols<T>); sizeof(T) == 2 && cols % 2) {
    store_unaligned_block(block, reinterpret_cast<uint16_t*>(first), cols, rows.count, count);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
    store_unaligned_block(block, reinterpret_cast<uint32_t*>(first), cols / kPerWord, rows.count, count / kPerWord);
  }
  __syncwarp();
}

}  // namespace fusedops::mlp
