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

// Sources and targets are [count, outer, inner]; a target is dense along inner.
struct Copy {
  Matrix source;
  const char* source_end;
  uint4* target;
  int64_t outer, inner, pitch, threads;  // the pitch in vectors
  // Neighbouring lanes take a run of a row's vectors, then go down a band of rows. A run is the whole row, or one
  // sector if the source is dense along outer. A thread has one row in each band.
  WideDivisor run, band, runs;
  const int64_t* row_index;
  int64_t source_rows;
  uint32_t first_block;
};

struct Params {
  Copy copies[kMaxCopies];
  int count;
  bool gates_next;
};

// The 16 bytes from byte `start` of `window` on. `start` is even, and under 16.
__device__ __forceinline__ uint4 shifted(uint32_t (&window)[8], uint32_t start) {
#pragma unroll
  for (int i = 0; i < 6; ++i) window[i] = start & 8 ? window[i + 2] : window[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) window[i] = start & 4 ? window[i + 1] : window[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) window[i] = __funnelshift_r(window[i], window[i + 1], start * 8);
  return {window[0], window[1], window[2], window[3]};
}

template <typename Element, typename Index>
__device__ __forceinline__ void copy_vectors(const Copy& copy, bool gates_next) {
  constexpr int kWidth = 16 / sizeof(Element);
  const Index index = Index{blockIdx.x - copy.first_block} * kThreads + threadIdx.x, band = copy.band.value;
  Index vector = index, first_row = copy.run.as<Index>().take(vector), run = copy.band.as<Index>().take(first_row);
  const Index batch = copy.runs.as<Index>().take(run);
  vector += run * Index(copy.run.value);
  const int64_t step = copy.source.col_stride, first = int64_t(vector) * kWidth;
  const int width = max(min(copy.inner - first, int64_t{kWidth}), int64_t{0});
  const Element* column =
      static_cast<const Element*>(copy.source.data) + batch * copy.source.batch_stride + first * step;
  uint4* target = copy.target + ((batch * Index(copy.outer) + first_row) * Index(copy.pitch) + vector);
  const Index target_step = band * Index(copy.pitch);

  const Element* sources[kPerThread];
  int valid[kPerThread];  // elements, or -1 where there is nothing to write
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const Index row = first_row + i * band;
    valid[i] = index < Index(copy.threads) && row < Index(copy.outer) ? width : -1;
    sources[i] = column + row * copy.source.row_stride;
  }
  if (copy.row_index) {
    griddepcontrol_wait();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t row = valid[i] > 0 ? copy.row_index[first_row + i * band] : 0;
      if (row < 0 || row >= copy.source_rows) valid[i] = min(valid[i], 0);
      sources[i] = column + row * copy.source.row_stride;
    }
  } else if (blockIdx.x < 2 * kEarlyBlocks) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (valid[i] > 0) prefetch_l2(sources[i]);
    }
  }
  if (gates_next) griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  // A dense source comes in the two aligned vectors round each of ours, unless they would reach past its end.
  bool in_windows = step == 1;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    in_windows &= valid[i] <= 0 || reinterpret_cast<const char*>(sources[i]) <= copy.source_end - 32;
  if (in_windows) {
    uint32_t windows[kPerThread][2][4];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(sources[i]);
      const uint4* first = reinterpret_cast<const uint4*>(address / 16 * 16);
      load_vector_if(valid[i] > 0, windows[i][0], first);
      load_vector_if(valid[i] > 0 && address % 16, windows[i][1], first + 1);
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      store_bits_if(
          valid[i] >= 0, target + i * target_step,
          shifted(reinterpret_cast<uint32_t (&)[8]>(windows[i]), reinterpret_cast<uintptr_t>(sources[i]) % 16));
    }
  } else {
    Element values[kPerThread][kWidth];
#pragma unroll
    for (int i = 0; i < kPerThread * kWidth; ++i) {
      values[i / kWidth][i % kWidth] = load_if(i % kWidth < valid[i / kWidth], sources[i / kWidth] + i % kWidth * step);
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      uint4 vector;
      memcpy(&vector, values[i], sizeof vector);
      store_bits_if(valid[i] >= 0, target + i * target_step, vector);
    }
  }
}

// 32-bit indices are several times cheaper.
template <typename Element, typename Index>
__global__ void __launch_bounds__(kThreads, 5) repack_kernel(const __grid_constant__ Params params) {
  int which = 0;
  while (which + 1 < params.count && blockIdx.x >= params.copies[which + 1].first_block) ++which;
  copy_vectors<Element, Index>(params.copies[which], params.gates_next);
}

Copy copy_of(const Matrix& source, int64_t count, int64_t outer, int64_t inner, const Repack& wish) {
  const int element = size_of(source.dtype);
  const int64_t pitch = std::max<int64_t>(repacked_pitch(inner * element) / 16, 1);
  const int64_t run = source.row_stride == 1 && source.col_stride != 1 && pitch % 2 == 0 ? 2 : pitch;
  const int64_t last = offset_of(source, count - 1, (wish.row_index ? wish.source_rows : outer) - 1, inner - 1);
  const int64_t band = ceil_div(outer, kPerThread);
  return {source,
          static_cast<const char*>(source.data) + (last + 1) * element,
          nullptr,
          outer,
          inner,
          pitch,
          count * band * pitch,
          WideDivisor::of(run),
          WideDivisor::of(std::max<int64_t>(band, 1)),
          WideDivisor::of(pitch / run),
          wish.row_index,
          wish.source_rows};
}

}  // namespace

Status repack(const Launch& launch, int64_t k, const Repack* wishes, int count, bool gates_next) {
  const int element = size_of(wishes->operand->dtype);
  Params params;
  params.count = 0, params.gates_next = gates_next;
  int64_t blocks = 0;
  for (const Repack* wish = wishes; wish < wishes + count; ++wish) {
    Operand& operand = *wish->operand;
    const bool by_rows = wish->layout == Layout::kRow;
    const int64_t outer = by_rows ? operand.extent : k, inner = by_rows ? k : operand.extent;
    for (void** data : {&operand.data, &operand.up}) {
      if (!*data) continue;
      Matrix source = by_rows ? static_cast<Matrix>(operand) : transposed(operand);
      source.data = *data;
      Copy& copy = params.copies[params.count++] = copy_of(source, operand.count, outer, inner, *wish);
      FUSEDOPS_TRY(launch.scratch(std::max<int64_t>(operand.count * outer * copy.pitch, 1) * 16, *data));
      copy.target = static_cast<uint4*>(*data), copy.first_block = blocks;
      blocks += ceil_div(copy.threads, kThreads);
    }
    const int64_t stride = repacked_pitch(inner * element) / element;
    operand.batch_stride = operand.count > 1 ? outer * stride : 0;
    operand.row_stride = by_rows ? stride : 1;
    operand.col_stride = by_rows ? 1 : stride;
    operand.layout = wish->layout;
  }
  if (!blocks) return nullptr;
  const Geometry geometry{static_cast<unsigned>(blocks), kThreads};
  const auto run = [&](auto index) {
    return element == 2 ? launch_kernel<repack_kernel<uint16_t, decltype(index)>>(launch, geometry, params)
                        : launch_kernel<repack_kernel<uint32_t, decltype(index)>>(launch, geometry, params);
  };
  return blocks * kThreads * kPerThread < INT32_MAX ? run(uint32_t{}) : run(uint64_t{});
}

}  // namespace fusedops
