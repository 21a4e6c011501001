// The mainloop for float32 on float16 tensor cores (split/product.cuh). A is read as it lies and split in registers; B
// comes from presplit().
#include "../split/product.cuh"
#include "kernel.cuh"

namespace fusedops::portable {
namespace {

// A block of A goes to registers all at once, so one stage serves it. With B's two, that fits in 99 KB.
template <typename S>
class SplitMainloop {
  using Product = split::Product<S::kCols>;
  static constexpr int kPlaneBytes = S::kCols * 128;
  static constexpr int kRecordBytes = 2 * kPlaneBytes + S::kCols * sizeof(split::ColumnNote);
  static constexpr int kSteps = split::kBlockK / 16;
  static constexpr int kPiecesAtOnce = 2;  // of 16 columns: four sums, which hides the latency of an mma
  static_assert(S::kBlockK == split::kBlockK && S::kRows == S::kThreads / 32 * 16 && S::kStages == 2);

 public:
  using Shape = S;
  using Prepared = split::Presplit;
  static constexpr int kSharedBytes = S::kABytes + 2 * kRecordBytes;

  __device__ __forceinline__ SplitMainloop(const Job& job, const Tile& tile, KRange k, uint8_t* shared,
                                           const Prepared& b)
      : job_(job),
        b_(b),
        tile_(tile),
        last_valid_k_(k.in_last_block),
        shared_(shared),
        a_(job.a, tile.batch, tile.row, tile.row_end, k.first),
        record_(b.first_record<S::kCols>(tile, job.b.up)) {}

  __device__ __forceinline__ void start() { fill_b(0), fill_a(0); }

  __device__ __forceinline__ void multiply() {
    split::Trail<S::kCols> trail;
    Product product(acc_, trail);
    if (tile_.blocks == 0) return;
    typename Product::Accumulators partial;
#pragma unroll 1
    for (int block = 0; block < tile_.blocks; ++block) {
      cp_async_wait<0>();
      __syncthreads();
      fill_b(block + 1);
      const auto* notes = reinterpret_cast<const split::ColumnNote*>(b_stage(block) + 2 * kPlaneBytes);
      const split::AnyStagedRows<S::kRows> rows{shared_, warp_row() + lane() / 4, is_col_dense(job_.a.layout)};
      const bool in_bands = product.load(block, rows, notes);
#pragma unroll 1
      for (bool first = true;; first = false, product.load_band(rows, false)) {
        bool more = in_bands && product.keep_band(block, first);
        split::Fragments a[kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) product.split(step, a[step]);
        if (!in_bands) product.record(block, rows, a);
        more = __syncthreads_or(more);
        if (!more) fill_a(block + 1);
        multiply_block(a, b_stage(block), partial);
        product.add(partial, notes);
        if (!more) break;
      }
      if (rarely(block + 1 == trail.midway(tile_.blocks))) product.keep_midway();
    }
    __syncthreads();
    const int region = threadIdx.x / split::kRegionThreads;
    uint8_t* scratch = shared_ + region * 2 * split::kScratchBytes;
    product.finish(
        {job_, b_, tile_, region * split::kRegionRows, 1 + region, {scratch, scratch + split::kScratchBytes}}, partial);
    __syncthreads();
  }

  __device__ __forceinline__ void share(typename S::Sums& sums, int) const {
    static_assert(S::kPassRows == S::kRows);
#pragma unroll
    for (int i = 0; i < S::kCols / 2; i += 2) {
      float* pair = &sums[0][warp_row() + lane() / 4 + i % 4 * 4][i / 4 * 8 + lane() % 4 * 2];
      *reinterpret_cast<float2*>(pair) = {acc_[i], acc_[i + 1]};
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int warp_row() { return threadIdx.x / 32 * 16; }
  __device__ uint8_t* b_stage(int block) const { return shared_ + S::kABytes + (block & 1) * kRecordBytes; }

  __device__ __forceinline__ void fill_a(int block) {
    if (block < tile_.blocks) a_.load(shared_, block + 1 < tile_.blocks ? S::kBlockK : last_valid_k_);
    cp_async_commit();
  }

  __device__ __forceinline__ void fill_b(int block) {
    if (block >= tile_.blocks) return;
#pragma unroll
    for (int first = 0; first < kRecordBytes; first += 16 * S::kThreads) {
      const int byte = first + 16 * threadIdx.x;
      if (first < 2 * kPlaneBytes || byte < kRecordBytes) cp_async<16>(b_stage(block) + byte, record_ + byte, 16);
    }
    record_ += kRecordBytes;
  }

  static __device__ __forceinline__ void multiply_block(const split::Fragments (&a)[kSteps], const uint8_t* planes,
                                                        typename Product::Accumulators& partial) {
#pragma unroll
    for (float& sum : partial) sum = 0.0f;
#pragma unroll
    for (int first = 0; first < S::kCols / 16; first += kPiecesAtOnce) {
      using Pieces = uint32_t[kPiecesAtOnce][4];
      const auto load = [&](Pieces& b, int plane, int step) {
        const uint32_t start = split::in_slab(lane() / 16 * 8 + lane() % 8, 32 * step + lane() / 8 % 2 * 16);
#pragma unroll
        for (int i = 0; i < kPiecesAtOnce; ++i) {
          ldmatrix(b[i], planes + plane * kPlaneBytes + (first + i) * 16 * 128 + start, /*transpose=*/false);
        }
      };
      const auto multiply = [&](const uint32_t (&a)[4], const Pieces& b) {
#pragma unroll
        for (int j = 0; j < 2 * kPiecesAtOnce; ++j) {
          mma<__half>(reinterpret_cast<float (&)[4]>(partial[8 * first + 4 * j]), a, b[j / 2][j % 2 * 2],
                      b[j / 2][j % 2 * 2 + 1]);
        }
      };
      Pieces b_high[kSteps], b_low;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        load(b_high[step], 0, step), load(b_low, 1, step);
        multiply(a[step].low, b_high[step]), multiply(a[step].shrunk, b_low);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) multiply(a[step].high, b_high[step]);
    }
  }

  const Job& job_;
  const Prepared& b_;
  const Tile& tile_;
  const int last_valid_k_;
  uint8_t* const shared_;
  TileLoader<S, S::kRows, /*kMayGate=*/false> a_;
  const uint8_t* record_;
  typename Product::Accumulators acc_;
};

}  // namespace
}  // namespace fusedops::portable

namespace fusedops {

Status launch_portable_split(const Launch& launch, const Job& job, const Plan& plan) {
  split::Presplit b;
  FUSEDOPS_TRY(split::presplit(launch, job, plan, b));
  return portable::launch_gemm<portable::SplitMainloop, float, Family::kPortableSplit>(launch, job, plan, b);
}

}  // namespace fusedops
