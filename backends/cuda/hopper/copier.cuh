// An A whose rows start on four bytes, but not on the sixteen that the TMA unit needs, is read where it lies
// by two spare warps. They lay it out as that unit would, a row of a slab at a time.
#pragma once

#include "pipeline.cuh"

namespace fusedops::hopper {

constexpr int kCopierThreads = 64;

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void copy_a(const Job& job, const Schedule& schedule, const Slabs& copy, Ring<Mainloop> ring,
                                       int copier) {
  const Operand& a = job.a;
  const int lane = threadIdx.x % 32, element = size_of(a.dtype), block_k = copy.block_k;
  const int64_t pitch = (copy.col_dense ? a.col_stride : a.row_stride) * element;
  Scheduler scheduler(job, schedule);
  griddepcontrol_wait();
  Tile tile;
  while (scheduler.next(tile)) {
    const int first_k = tile.first_block * block_k, rows = tile.row_end - tile.row;
    const uint8_t* block = static_cast<const uint8_t*>(a.data) + offset_of(a, tile.batch, tile.row, first_k) * element +
                           4 * copier * pitch + 4 * lane;
    int k = job.k - first_k;
#pragma unroll 1
    for (int blocks = tile.blocks; blocks > 0; --blocks, ring.advance()) {
      ring.wait_empty();
      uint32_t target = shared_address(ring.a()) + swizzled(4 * copier, 4 * lane);
      int inner = (copy.col_dense ? rows : k) - lane * (copy.slab_width / 32);
#pragma unroll 1
      for (int slab = 0; slab < copy.slabs; ++slab, inner -= copy.slab_width) {
        // Each warp takes four rows of every eight. A copy holds on to its address for long, so they take turns.
        const uint8_t* sources[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) sources[i] = block + slab * 128 + i * pitch;
        int outer = inner > 0 ? (copy.col_dense ? k : rows) - 4 * copier : 0;
#pragma unroll 1
        for (int row = 0; row < copy.slab_rows; row += 32, outer -= 32, target += 32 * 128) {
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const int down = i / 4 * 8 + i % 4;
            cp_async_word((target ^ i % 4 * 16) + down * 128, sources[i % 4], down < outer);
            sources[i % 4] += 8 * pitch;
          }
        }
      }
      cp_async_mbarrier_arrive(ring.full());
      block += copy.col_dense ? block_k * pitch : S::kSpec.k_bytes, k -= block_k;
    }
  }
  cp_async_wait_all();
}

}  // namespace fusedops::hopper
