// Copies operands that a kernel cannot read where they lie into rows that start on 16 bytes.
#include "launch.h"
#include "ptx.cuh"

namespace fusedops {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxCopies = 3;  // left, right and up

// Sources and targets are [count, outer, inner]; a target is dense along inner.
struct Copy {
  Matrix source;
  uint4* target;
  int64_t count, outer, inner, pitch;  // pitch in 16-byte vectors
  const int64_t* row_index;
  int64_t source_rows;
};

struct Params {
  Copy copies[kMaxCopies];
};

template <typename Element, typename Index>
__device__ void copy_vectors(const Copy& copy) {
  constexpr int kWidth = 16 / sizeof(Element);
  const Index outer_size = copy.outer, pitch = copy.pitch, total = copy.count * copy.outer * copy.pitch;
  // Neighbouring lanes read along the source's dense axis, and two of them fill a 32-byte sector of the target.
  const bool transposing = copy.source.row_stride == 1 && copy.source.col_stride != 1 && pitch % 2 == 0;
  const Index run = transposing ? 2 : pitch, runs = pitch / run;
  for (Index index = Index{blockIdx.x} * kThreads + threadIdx.x; index < total; index += Index{gridDim.x} * kThreads) {
    const Index line = index / run, outer = line % outer_size, sheet = line / outer_size;
    const Index batch = sheet / runs, vector = sheet % runs * run + index % run;
    int64_t row = outer, valid = copy.inner - int64_t(vector) * kWidth;
    if (copy.row_index) {
      row = copy.row_index[outer];
      if (row < 0 || row >= copy.source_rows) valid = row = 0;
    }
    const Element* source = static_cast<const Element*>(copy.source.data) + batch * copy.source.batch_stride +
                            row * copy.source.row_stride + int64_t(vector) * kWidth * copy.source.col_stride;
    alignas(16) Element values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = i < valid ? source[i * copy.source.col_stride] : 0;
    copy.target[(int64_t(batch) * outer_size + outer) * pitch + vector] = reinterpret_cast<const uint4&>(values);
  }
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) repack_kernel(const __grid_constant__ Params params) {
  follow_previous_kernel();
  const Copy& copy = params.copies[blockIdx.y];
  if (copy.count * copy.outer * copy.pitch < INT32_MAX) {
    copy_vectors<Element, uint32_t>(copy);  // 32-bit division is several times cheaper
  } else {
    copy_vectors<Element, uint64_t>(copy);
  }
}

}  // namespace

Status repack(const Launch& launch, int64_t depth, const Repack* wishes, int count) {
  const int element = size_of(wishes->operand->dtype);
  Params params;
  unsigned copies = 0;
  int64_t most_vectors = 1;
  for (const Repack* wish = wishes; wish < wishes + count; ++wish) {
    Operand& operand = *wish->operand;
    const bool by_rows = wish->layout == Layout::kRow;
    const int64_t outer = by_rows ? operand.extent : depth, inner = by_rows ? depth : operand.extent;
    const int64_t pitch = repacked_pitch(inner * element) / 16, vectors = operand.count * outer * pitch;
    for (void** data : {&operand.data, &operand.up}) {
      if (!*data) continue;
      Matrix source = by_rows ? static_cast<Matrix>(operand) : transposed(operand);
      source.data = *data;
      FUSEDOPS_TRY(launch.scratch(std::max<int64_t>(vectors, 1) * 16, *data));
      params.copies[copies++] = {source,          static_cast<uint4*>(*data), operand.count, outer, inner, pitch,
                                 wish->row_index, wish->source_rows};
    }
    const int64_t stride = pitch * 16 / element;
    operand.batch_stride = operand.count > 1 ? outer * stride : 0;
    operand.row_stride = by_rows ? stride : 1;
    operand.col_stride = by_rows ? 1 : stride;
    operand.layout = wish->layout;
    most_vectors = std::max(most_vectors, vectors);
  }
  const unsigned blocks = std::min<int64_t>(ceil_div(most_vectors, kThreads), 32 * launch.card.multiprocessors);
  const Geometry geometry{dim3(blocks, copies), kThreads};
  return element == 2 ? launch_kernel<repack_kernel<uint16_t>>(launch, geometry, params)
                      : launch_kernel<repack_kernel<uint32_t>>(launch, geometry, params);
}

}  // namespace fusedops
