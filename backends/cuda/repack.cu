// Copies operands that a kernel cannot read where they lie into rows that start on 16 bytes.
// What pads a row is never used, so it may hold anything.
#include "../common/divisor.cuh"
#include "../common/epilogue.cuh"
#include "launch.h"
#include "ptx.cuh"

namespace fusedops {
namespace {

constexpr int kThreads = 256, kPerThread = 4;  // a thread copies the same 16 bytes of this many rows
constexpr int kMaxCopies = 3;                  // A, B and up

// Sources and targets are [count, outer, inner]; a target is dense along inner. The pass is short enough for its
// arithmetic to show, so Index has 32 bits where it can.
template <typename Index>
struct Copy {
  const void* source;
  uint4* target;
  Index batch_stride, row_stride, step;
  Index outer, inner, pitch, threads;  // the pitch in vectors
  // Neighbouring lanes take a run of a row's vectors, then go down a band of rows. A run is the whole row, or one
  // sector if the source is dense along outer. A thread has one row in each band.
  BasicDivisor<Index> run, band, runs;
};

template <typename Index>
struct Params {
  uint32_t first_blocks[kMaxCopies];
  bool gates_next;
  const int64_t* row_index;  // see MatmulExtension
  int64_t source_rows;
  Copy<Index> copies[kMaxCopies];
};

// Up to 16 bytes from an even address, by the aligned words that hold any of them. Nothing past them is read.
struct Words {
  uint32_t words[4], shift;
  int reach;
  uint16_t last_half;

  __device__ __forceinline__ void load(const void* source, int bytes) {
    const uint32_t skipped = reinterpret_cast<uintptr_t>(source) % 4;
    const auto* first = reinterpret_cast<const uint32_t*>(static_cast<const char*>(source) - skipped);
    reach = bytes > 0 ? bytes + skipped : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = load_if(4 * i + 4 <= reach, first + i);
    last_half = load_if(reach % 4 != 0, reinterpret_cast<const uint16_t*>(first) + reach / 2 - 1);
    shift = 8 * skipped;
  }
  __device__ __forceinline__ uint4 vector() const {
    const auto loaded = [&](int i) { return i < 4 && 4 * i + 4 <= reach ? words[i % 4] : uint32_t{last_half}; };
    const auto word = [&](int i) { return __funnelshift_r(loaded(i), loaded(i + 1), shift); };
    return {word(0), word(1), word(2), word(3)};
  }
};

template <typename Element, typename Index>
__global__ void __launch_bounds__(kThreads, 5) repack_kernel(const __grid_constant__ Params<Index> params) {
  constexpr int kWidth = 16 / sizeof(Element);
  const int which = (blockIdx.x >= params.first_blocks[1]) + (blockIdx.x >= params.first_blocks[2]);
  const Copy<Index>& copy = params.copies[which];
  const Index index = Index{blockIdx.x - params.first_blocks[which]} * kThreads + threadIdx.x, band = copy.band.value;
  Index vector = index, first_row = copy.run.take(vector), run = copy.band.take(first_row);
  const Index batch = copy.runs.take(run);
  vector += run * copy.run.value;
  const Index first = vector * kWidth;
  const int width = first < copy.inner ? min(copy.inner - first, Index{kWidth}) : 0;
  const Element* column = static_cast<const Element*>(copy.source) + (batch * copy.batch_stride + first * copy.step);
  uint4* target = copy.target + ((batch * copy.outer + first_row) * copy.pitch + vector);

  const Element* sources[kPerThread];
  int valid[kPerThread];  // elements, or -1 where there is nothing to write
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const Index row = first_row + i * band;
    valid[i] = index < copy.threads && row < copy.outer ? width : -1;
    sources[i] = column + row * copy.row_stride;
  }
  if (params.row_index) {
    griddepcontrol_wait();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t row = valid[i] > 0 ? params.row_index[first_row + i * band] : 0;
      if (row < 0 || row >= params.source_rows) valid[i] = min(valid[i], 0);
      sources[i] = column + Index(row) * copy.row_stride;
    }
  } else if (blockIdx.x < 2 * kEarlyBlocks) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (valid[i] > 0) prefetch_l2(sources[i]);
    }
  }
  if (params.gates_next) griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  uint4 vectors[kPerThread];
  if (copy.step == 1) {
    Words words[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) words[i].load(sources[i], valid[i] * int(sizeof(Element)));
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) vectors[i] = words[i].vector();
  } else {
    Element values[kPerThread][kWidth];
#pragma unroll
    for (int i = 0; i < kPerThread * kWidth; ++i) {
      values[i / kWidth][i % kWidth] =
          load_if(i % kWidth < valid[i / kWidth], sources[i / kWidth] + i % kWidth * copy.step);
    }
    memcpy(vectors, values, sizeof vectors);
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) store_bits_if(valid[i] >= 0, target + i * band * copy.pitch, vectors[i]);
}

// One matrix to copy, as the host works it out.
struct Task {
  Matrix source;
  void* target;
  int64_t count, outer, inner, pitch;

  int64_t band() const { return ceil_div(outer, kPerThread); }
  int64_t threads() const { return count * band() * pitch; }

  template <typename Index>
  Copy<Index> as_copy() const {
    using Divisor = BasicDivisor<Index>;
    const int64_t run = source.row_stride == 1 && source.col_stride != 1 && pitch % 2 == 0 ? 2 : pitch;
    Copy<Index> copy{source.data, static_cast<uint4*>(target)};
    copy.batch_stride = source.batch_stride, copy.row_stride = source.row_stride, copy.step = source.col_stride;
    copy.outer = outer, copy.inner = inner, copy.pitch = pitch, copy.threads = threads();
    copy.run = Divisor::of(run), copy.runs = Divisor::of(pitch / run);
    copy.band = Divisor::of(std::max<int64_t>(band(), 1));
    return copy;
  }
};

template <typename Index>
Status launch_tasks(const Launch& launch, const Task* tasks, int count, const Repack& wish, bool gates_next) {
  Params<Index> params{{}, gates_next, wish.row_index, wish.source_rows};
  uint32_t blocks = 0;
  for (int i = 0; i < kMaxCopies; ++i) {
    params.first_blocks[i] = blocks;
    if (i >= count) continue;
    params.copies[i] = tasks[i].as_copy<Index>();
    blocks += ceil_div(tasks[i].threads(), kThreads);
  }
  if (!blocks) return nullptr;
  return size_of(tasks->source.dtype) == 2
             ? launch_kernel<repack_kernel<uint16_t, Index>>(launch, {blocks, kThreads}, params)
             : launch_kernel<repack_kernel<uint32_t, Index>>(launch, {blocks, kThreads}, params);
}

}  // namespace

Status repack(const Launch& launch, int64_t k, const Repack* wishes, int count, bool gates_next) {
  const int element = size_of(wishes->operand->dtype);
  Task tasks[kMaxCopies];
  int task_count = 0;
  int64_t reach = 0;  // the largest offset, in elements
  for (const Repack* wish = wishes; wish < wishes + count; ++wish) {
    Operand& operand = *wish->operand;
    const bool by_rows = wish->layout == Layout::kRow;
    const int64_t outer = by_rows ? operand.extent : k, inner = by_rows ? k : operand.extent;
    const int64_t stride = repacked_pitch(inner * element) / element,
                  pitch = std::max<int64_t>(stride * element / 16, 1);
    Matrix source = by_rows ? static_cast<Matrix>(operand) : transposed(operand);
    reach = std::max({reach, offset_of(source, operand.count - 1, std::max(wish->source_rows, outer), inner),
                      operand.count * (outer + kPerThread) * pitch * 16 / element});
    for (void** data : {&operand.data, &operand.up}) {
      if (!(source.data = *data)) continue;
      FUSEDOPS_TRY(launch.scratch(std::max<int64_t>(operand.count * outer * pitch, 1) * 16, *data));
      tasks[task_count++] = {source, *data, operand.count, outer, inner, pitch};
    }
    operand.batch_stride = operand.count > 1 ? outer * stride : 0;
    operand.row_stride = by_rows ? stride : 1;
    operand.col_stride = by_rows ? 1 : stride;
    operand.layout = wish->layout;
  }
  return (reach < INT32_MAX ? launch_tasks<uint32_t> : launch_tasks<uint64_t>)(launch, tasks, task_count, *wishes,
                                                                               gates_next);
}

}  // namespace fusedops
