// The mainloop for TF32 at float16's rate: it multiplies the copies of narrow.h. Where an element's own size cannot
// show that what its row and column have lost is negligible, the tile is multiplied again in TF32, and that element
// alone takes the second result.
#include "direct.cuh"
#include "narrow.h"

namespace fusedops::hopper {
namespace {

// The share of an element's mass that float16's range may cost it. Rounding to TF32 costs up to twice that.
constexpr float kLossBudget = 0x1p-11f;

template <typename S>
struct Narrowed : Direct<S> {
  using Base = Direct<S>;
  static constexpr bool kMayRepeat = true;
  struct Scales {
    bool repeats;  // the consumers' verdict, in the first stage's
  };
  struct Operands : Base::Operands {
    LineNotes a_notes, b_notes;
    typename Base::Operands original;
  };
  static constexpr int kCount = S::kCols / 2, kThreads = S::kConsumers * 128, kBarrier = 2;
  static_assert(S::kBlocks == 1 && !S::kPingPong && kCount == 128 && kNotesUnit % S::kRows == 0 &&
                kNotesUnit % S::kCols == 0);

  // The producer's side. The verdict is usually in by the middle of the tile.
  template <typename FillStages>
  static __device__ __forceinline__ void repeat_if_asked(const Operands& operands, const Job& job,
                                                         Shared<Narrowed>& shared, Tile tile, uint32_t count,
                                                         FillStages fill_stages) {
    mbarrier_wait(shared_address(shared.turn), count % 2);
    if (!shared.scales[0].repeats) return;
    typename Base::Producer producer(operands.original, job, false, 0);
    tile.first_block *= 2;
    producer.start(tile);
    fill_stages(producer, 2 * tile.blocks);
  }

  // A bit for each of a thread's accumulators.
  struct Doubts {
    uint32_t words[kCount / 32] = {};

    __device__ bool has(int i) const { return words[i / 32] >> i % 32 & 1; }
    __device__ bool any() const { return words[0] | words[1] | words[2] | words[3]; }
  };

  // Of the lines that meet in a thread's accumulators.
  struct Notes {
    const LineNote *rows, *cols;

    __device__ const LineNote& row(int i) const { return rows[i / 2 % 2 * 8]; }
    __device__ const LineNote& col(int i) const { return cols[i / 4 * 8 + i % 2]; }
  };

  // A sum is a lower bound on its element's mass. So is the sum over the first half of K, and both seldom cancel.
  static __device__ __forceinline__ void multiply(const Operands& operands, const Job&, Consumer<Narrowed>& consumer,
                                                  const Tile& tile, typename S::Accumulators& acc) {
    const LineNote* cols = operands.b_notes.of(tile.b_batch) + tile.col;
    const Notes notes{operands.a_notes.of(tile.batch) + tile.row + consumer.warp_row() + consumer.lane / 4,
                      cols + consumer.lane % 4 * 2};
    float losses[2 + S::kCols / 32] = {notes.row(0).loss, notes.row(2).loss};  // the warp has each line's
#pragma unroll
    for (int i = 0; i < S::kCols / 32; ++i) losses[2 + i] = cols[32 * i + consumer.lane].loss;
    Doubts doubts;
    bool is_open = true;  // the verdict
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      if (const int blocks = (tile.blocks + 1 - half) / 2; blocks > 0) {
        operands.a.col_dense
            ? Base::template from_shared<Input::kFloat16, false, true, false>(consumer, blocks, acc, half)
            : Base::template from_shared<Input::kFloat16, false, false, false>(consumer, blocks, acc, half);
      }
      pin(acc[0]);
      if (!is_open) break;
      pin(losses);  // else the products wait for these loads
      bool is_lossy = false;
#pragma unroll
      for (const float loss : losses) is_lossy |= loss != 0.0f;
      if (rarely(__any_sync(kWholeWarp, is_lossy))) audit(notes, acc[0], half == 0, doubts);
      is_open = barrier_any<kThreads>(kBarrier, doubts.any());
      if (consumer.warpgroup() == 0 && (half || !is_open)) {
        if (threadIdx.x == 0) consumer.shared.scales[0].repeats = is_open;
        mbarrier_arrive(shared_address(consumer.shared.turn));
      }
    }
    scale_back(notes, acc[0]);
    if (rarely(is_open)) replace_doubtful(operands, consumer, 2 * tile.blocks, doubts, acc);
  }

  static __device__ __forceinline__ void audit(const Notes& notes, const float (&acc)[kCount], bool is_first,
                                               Doubts& doubts) {
    Doubts now;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float loss = fmaf(notes.row(i).loss, notes.col(i).largest, notes.row(i).largest * notes.col(i).loss);
      if (!(fabsf(acc[i]) * kLossBudget >= loss)) now.words[i / 32] |= 1u << i % 32;
    }
#pragma unroll
    for (int i = 0; i < kCount / 32; ++i) doubts.words[i] = now.words[i] & (is_first ? ~0u : doubts.words[i]);
  }

  // The row's unit comes in two factors, so that no step leaves float32's range unless the result does.
  static __device__ __forceinline__ void scale_back(const Notes& notes, float (&acc)[kCount]) {
    float moderate[2], rest[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      moderate[r] = fminf(fmaxf(notes.row(2 * r).unit, 0x1p-64f), 0x1p64f);
      rest[r] = __fdividef(notes.row(2 * r).unit, moderate[r]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] = acc[i] * moderate[i / 2 % 2] * notes.col(i).unit * rest[i / 2 % 2];
  }

  static __device__ __forceinline__ void replace_doubtful(const Operands& operands, Consumer<Narrowed>& consumer,
                                                          int blocks, const Doubts& doubts,
                                                          typename S::Accumulators& acc) {
    float kept[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) kept[i] = acc[0][i];
    asm volatile("" ::"l"(kept) : "memory");  // to local memory, since the registers hold only one set
    __builtin_assume(blocks > 0);
    Base::multiply_tf32(operands.original, consumer, blocks, acc);
    pin(acc[0]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!doubts.has(i)) acc[0][i] = kept[i];
    }
  }
};

template <typename S>
Status launch_narrowed(const Launch& launch, const Job& job, const Plan& plan) {
  NarrowOperand a, b;
  FUSEDOPS_TRY(narrow(launch, job, a, b));
  Job copies = job;
  copies.a = a.copy, copies.b = b.copy;
  Params<Narrowed<S>> params;
  auto& operands = params.operands;
  // Stale rows would be doubted.
  FUSEDOPS_TRY(Direct<S>::encode(operands, copies, plan, /*may_be_stale=*/false));
  FUSEDOPS_TRY(Direct<S>::encode(operands.original, job, plan, /*may_be_stale=*/true));
  operands.prefetch_blocks = 0;  // the copies are still being written
  operands.a_notes = a.notes, operands.b_notes = b.notes;
  return launch_gemm(launch, job, plan, operands.a.block_k, params);
}

}  // namespace
}  // namespace fusedops::hopper

namespace fusedops {

Status launch_hopper_narrowed(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<Family::kHopperNarrowed>(plan.kernel, [&](auto index) {
    return hopper::launch_narrowed<hopper::TileShape<decltype(index)::value>>(launch, job, plan);
  });
}

}  // namespace fusedops
