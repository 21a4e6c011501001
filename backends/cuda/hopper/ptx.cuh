// Hopper's barriers, clusters and bulk copies. Addresses are 32-bit shared-memory addresses.
#pragma once

#include <cuda.h>

#include "../ptx.cuh"

namespace fusedops::hopper {

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The same place in the shared memory of block `rank` of the cluster.
__device__ __forceinline__ uint32_t mapa(uint32_t address, int rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

__device__ __forceinline__ void mbarrier_arrive_cluster(uint32_t remote_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_barrier) : "memory");
}

// Returns once the phase of that parity has completed. A new barrier counts as having completed parity 1.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\nretry:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ bool mbarrier_test_wait(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
}

// Orders earlier writes to shared memory before other blocks' later reads.
__device__ __forceinline__ void cluster_sync() {
#if CUDART_VERSION >= 12080
  // The barrier's own release would also wait for global memory.
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#endif
}

// It does not wait for earlier stores to land.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ __forceinline__ void cluster_sync_relaxed() { cluster_arrive_relaxed(), cluster_wait(); }

__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Coordinates in a tensor map, the dense axis first.
struct Corner {
  int inner, outer, batch;
};

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.inner),
               "r"(at.outer), "r"(at.batch)
               : "memory");
}

__device__ __forceinline__ void cp_async_bulk_prefetch(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// What is read once is the first to leave L2, and so pushes out nothing that is used again.
__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  // That of a load without a hint, as CUTLASS has it for sm_90. createpolicy's evict_normal is another, and slower.
  constexpr uint64_t kDefault = 0x1000000000000000;
  uint64_t evict_first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  return read_once ? evict_first : kDefault;
}

// With `to_pair`, the box lands in both blocks of the cluster and counts towards both barriers.
__device__ __forceinline__ void tma_load(uint32_t target, const CUtensorMap& map, Corner at, uint32_t barrier,
                                         bool to_pair, uint64_t policy) {
#define FUSEDOPS_LOAD_BOX(MODE, AFTER)                                                                             \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" MODE                  \
               " [%0], [%1, {%2, %3, %4}], [%5]" AFTER ";" ::"r"(target),                                          \
               "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(barrier), "h"(uint16_t{3}), "l"(policy) \
               : "memory")
  if (to_pair) {
    FUSEDOPS_LOAD_BOX(".multicast::cluster", ", %6");
  } else {
    FUSEDOPS_LOAD_BOX(".L2::cache_hint", ", %7");
  }
#undef FUSEDOPS_LOAD_BOX
}

__device__ __forceinline__ void cp_async_bulk(uint32_t target, const void* source, uint32_t bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// A word that does not exist arrives as zero.
__device__ __forceinline__ void cp_async_word(uint32_t target, const void* source, bool exists) {
  asm volatile(
      "{\n.reg .pred absent;\nsetp.eq.b32 absent, %2, 0;\ncp.async.ca.shared.global [%0], [%1], 4, absent;\n}" ::"r"(
          target),
      "l"(source), "r"(int{exists})
      : "memory");
}

// Counts as this thread's arrival once the words that it has asked for are there.
__device__ __forceinline__ void cp_async_mbarrier_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes the writes to shared memory that this thread has made or seen visible to bulk copies and wgmma.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The whole warp calls this, and one lane, always the same, stores.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner at, uint32_t source) {
  asm volatile(
      "{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\n"
      "@one cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;\n}" ::"l"(&map),
      "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(source)
      : "memory");
}

// Returns once all but the latest kPending of this thread's stores have read their shared memory.
template <int kPending>
__device__ __forceinline__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void stmatrix(uint32_t row, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r0), "r"(r1), "r"(r2),
               "r"(r3)
               : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, of which each lane holds two neighbours in a row.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

__device__ __forceinline__ void st_shared_v2(uint32_t target, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(target), "f"(first), "f"(second) : "memory");
}

__device__ __forceinline__ float4 ld_shared_cluster(uint32_t remote) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(remote));
  return v;
}

// Where TMA and wgmma keep byte `byte` of row `row`, for rows of 128 or 64 bytes.
template <int kRowBytes = 128>
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t byte) {
  return row * kRowBytes + (byte ^ (kRowBytes == 128 ? row % 8 : row / 2 % 4) * 16);
}

}  // namespace fusedops::hopper
