// Matrices in shared memory, and their way from and to global memory.
//
// Weights, inputs and results all lie in blocks of 16 rows of 128 bytes, swizzled as wgmma reads them. One warp moves
// one block at a time. Shared memory is named by 32-bit addresses, and every block starts on a multiple of 1024.
#pragma once

#include "../ptx.cuh"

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
  int piece_bytes;  // 16 or 4 if each row is a whole number of such pieces, dense and aligned; else 0
};

// The rows that a block covers. Past the end of a matrix, the count is 0 or less.
struct Rows {
  int64_t first;
  int count;
};

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % 32; }

// Each 16 bytes of a row move by the row's number, so that neither a row nor a column meets a bank twice.
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t byte) {
  return row * kRowBytes + (byte ^ row % 8 * 16);
}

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

// The long way to fill half of a block, four bytes at a time. Lanes run down the rows if `is_down`, else along them.
template <typename T>
__device__ __noinline__ void load_strided_half(uint32_t block, const char* first, int64_t row_stride,
                                               int64_t col_stride, int rows, int cols, bool is_down, int half) {
  constexpr int kPerWord = 4 / sizeof(T);
  const int row_step = !is_down, word_step = 2 * is_down;
  const int first_row = is_down ? lane_index() % 16 : 8 * half;
  const int first_word = is_down ? lane_index() / 16 + 16 * half : lane_index();
  const int64_t step = row_step * row_stride + word_step * kPerWord * col_stride;
  const char* source = first + first_row * row_stride + first_word * kPerWord * col_stride;
  const auto place = [&](int i) {
    return block + swizzled(first_row + i * row_step, 4 * (first_word + i * word_step));
  };
  [[maybe_unused]] uint16_t pairs[8][2];
#pragma unroll
  for (int i = 0; i < 8; ++i, source += step) {
    const int cols_left = first_row + i * row_step < rows ? cols - (first_word + i * word_step) * kPerWord : 0;
    if constexpr (kPerWord == 1) {
      cp_async<4>(&shared_at<char>(place(i)), source, cols_left > 0 ? 4 : 0);
    } else {
      pairs[i][0] = load_if(cols_left > 0, reinterpret_cast<const uint16_t*>(source));
      pairs[i][1] = load_if(cols_left > 1, reinterpret_cast<const uint16_t*>(source + col_stride));
    }
  }
  if constexpr (kPerWord == 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) shared_at<uint32_t>(place(i)) = __byte_perm(pairs[i][0], pairs[i][1], 0x5410);
  }
}

// Starts to copy rows of a view to blocks that lie `pitch` apart, with zeros where the matrix ends.
// They are ready after wait_for_blocks().
template <typename T>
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
  const bool has_words = sizeof(T) == 4 || view.piece_bytes == 4;
  const int64_t col_stride = view.piece_bytes == 4 ? 4 : view.col_stride;
  const int cols = sizeof(T) == 2 && has_words ? view.cols / 2 : view.cols, block_cols = has_words ? 32 : 64;
  // Going down, each half is 64 bytes of every row. A 16-bit matrix that ends in the first has no use for the second.
  const bool is_narrow = view.cols <= kBlockCols<T> / 2, is_down = is_narrow || view.row_stride < view.col_stride;
  const int halves = sizeof(T) == 2 && is_narrow ? 1 : 2 * blocks_of<T>(view.cols);
#pragma unroll 1
  for (int half = 0; half < halves; ++half) {
    const int col = half / 2 * block_cols;
    const auto load = [&](auto type) {
      load_strided_half<decltype(type)>(block + half / 2 * pitch, first + col * col_stride, view.row_stride, col_stride,
                                        rows.count, cols - col, is_down, half % 2);
    };
    has_words ? load(float{}) : load(T{});
  }
}

__device__ __forceinline__ void wait_for_blocks() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();
}

// The long way to empty a block, one element at a time.
template <typename T>
__device__ __noinline__ void store_unaligned_block(uint32_t block, T* first, int row_stride, int rows, int cols) {
  __builtin_assume(__isGlobal(first));
  const float per_col = __fdividef(1.0f, cols);
#pragma unroll 4
  for (int i = lane_index(); i < rows * cols; i += 32) {
    const int row = (i + 0.5f) * per_col, col = i - row * cols;
    first[row * row_stride + col] = shared_at<T>(block + swizzled(row, col * sizeof(T)));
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
  } else if (sizeof(T) == 2 && cols % 2 == 0) {
    store_unaligned_block(block, reinterpret_cast<float*>(first), cols / 2, rows.count,
                          min(cols - first_col, kBlockCols<T>) / 2);
  } else {
    store_unaligned_block(block, first, cols, rows.count, min(cols - first_col, kBlockCols<T>));
  }
  __syncwarp();
}

}  // namespace fusedops::mlp
