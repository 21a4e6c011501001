// The copies that fill a stage. Each lane of the producer's warp has one of its own, all worked out beforehand: one
// thread that looped over them would take longer than a small tile's products.
#pragma once

#include "ptx.cuh"
#include "tensor_map.h"

namespace fusedops::hopper {

// Where the copies go: a stage, or only as far as L2.
struct StageFill {
  uint32_t a, b, scales, barrier;
  bool prefetch_only;
  bool skip_a, skip_b;  // it is in place already, or others see to it

  // What all the lanes' copies bring.
  __device__ void expect(uint32_t bytes) const {
    if (!prefetch_only && threadIdx.x % 32 == 0) mbarrier_arrive_expect_tx(barrier, bytes);
  }
  __device__ void copy_bytes(uint32_t target, const void* source, uint32_t bytes) const {
    prefetch_only ? cp_async_bulk_prefetch(source, bytes) : cp_async_bulk(target, source, bytes, barrier);
  }
};

// Walks along K through one slab of an operand's tiles, if it has that many. A block of a pair loads half of the slab's
// rows, for both.
class BoxCursor {
 public:
  __device__ BoxCursor(const OperandCopy& copy, int slab, bool to_pair, int rank)
      : BoxCursor(copy, copy.map, slab, to_pair, rank) {}
  __device__ BoxCursor(const Slabs& copy, const CUtensorMap& map, int slab, bool to_pair, int rank)
      : map_(&map),
        exists_(slab < copy.slabs),
        to_pair_(to_pair),
        read_once_(copy.read_once),
        col_dense_(copy.col_dense),
        batched_(copy.batched),
        block_k_(copy.block_k),
        first_inner_(slab * copy.slab_width),
        first_row_(to_pair ? rank * (copy.slab_rows >> 1) : 0),
        offset_((slab * copy.slab_rows + first_row_) * 128) {
    asm volatile("" : "+l"(map_));  // else it is worked out anew for every copy
  }

  __device__ void start(int first, int block, int batch, int first_k = 0) {
    const int k = first_k + block * block_k_;
    at_ = {(col_dense_ ? first : k) + first_inner_, (col_dense_ ? k : first) + first_row_, batched_ ? batch : 0};
  }

  // Moves on to the next block, wanted or not.
  __device__ __forceinline__ void copy(bool wanted, const StageFill& to, uint32_t target) {
    if (wanted & exists_) {
      to.prefetch_only ? tma_prefetch(*map_, at_)
                       : tma_load(target + offset_, *map_, at_, to.barrier, to_pair_, cache_policy(read_once_));
    }
    if (col_dense_) at_.outer += block_k_;
    if (!col_dense_) at_.inner += block_k_;
  }

 private:
  const CUtensorMap* map_;
  const bool exists_, to_pair_, read_once_, col_dense_, batched_;
  const int block_k_, first_inner_, first_row_, offset_;
  Corner at_;
};

}  // namespace fusedops::hopper
