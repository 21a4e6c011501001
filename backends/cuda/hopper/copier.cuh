// A left operand whose rows start on four bytes, but not on the sixteen that the TMA unit needs, is read where it lies
// by two spare warps. They lay it out as that unit would, a row of a slab at a time.
#pragma once

#include "pipeline.cuh"

namespace fusedops::hopper {

constexpr int kCopierThreads = 64;

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void copy_left(const Job& job, const Schedule& schedule, const OperandCopy& copy,
                                          Ring<Mainloop> ring, int copier) {
  const Operand& left = job.left;
  const int lane = threadIdx.x % 32, element = size_of(left.dtype), block_depth = copy.block_depth;
  const int64_t pitch = (copy.col_dense ? left.col_stride : left.row_stride) * element;
  Scheduler scheduler(job, schedule);
  await_previous_kernel();
  Tile tile;
  while (scheduler.next(tile)) {
    const int first_depth = tile.first_block * block_depth, rows = tile.row_end - tile.row;
    const uint8_t* block = static_cast<const uint8_t*>(left.data) +
                           offset_of(left, tile.batch, tile.row, first_depth) * element + 4 * copier * pitch + 4 * lane;
    int depth = job.depth - first_depth;
#pragma unroll 1
    for (int blocks = tile.blocks; blocks > 0; --blocks, ring.advance()) {
      ring.await_room();
      uint32_t target = shared_address(ring.left()) + swizzled(4 * copier, 4 * lane);
      int inner = (copy.col_dense ? rows : depth) - lane * (copy.slab_width / 32);
#pragma unroll 1
      for (int slab = 0; slab < copy.slabs; ++slab, inner -= copy.slab_width) {
        // Each warp takes four rows of every eight. A copy holds on to its address for long, so they take turns.
        const uint8_t* sources[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) sources[i] = block + slab * 128 + i * pitch;
        int outer = inner > 0 ? (copy.col_dense ? depth : rows) - 4 * copier : 0;
#pragma unroll 1
        for (int row = 0; row < copy.slab_rows; row += 32, outer -= 32, target += 32 * 128) {
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const int down = i / 4 * 8 + i % 4;
            copy_word_async((target ^ i % 4 * 16) + down * 128, sources[i % 4], down < outer);
            sources[i % 4] += 8 * pitch;
          }
        }
      }
      arrive_after_copies(ring.full());
      block += copy.col_dense ? block_depth * pitch : S::kSpec.depth, depth -= block_depth;
    }
  }
  await_all_copies();
}

}  // namespace fusedops::hopper
