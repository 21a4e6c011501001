// What a vector core does with finished sums: scale, bias, addend, activation, gate, one rounding.
#pragma once

#include "arguments.h"
#include "vector_core.h"

#include "lib/matmul_intf.h"

namespace fusedops::ascend {

// Null where absent.
struct MatmulTensors {
  GM_ADDR a;
  GM_ADDR b;
  GM_ADDR bias;
  GM_ADDR alpha;
  GM_ADDR c;
  GM_ADDR out;
  GM_ADDR preactivation;
  GM_ADDR scratch;
};

// A rectangle of the output.
struct Band {
  int64_t batch, row, column;
  int32_t rows, columns;
};

__aicore__ inline int64_t plane_size(const MatmulArguments& arguments, const TCubeTiling& tiling) {
  return static_cast<int64_t>(arguments.band_rows) * tiling.singleCoreN;
}

class BandEpilogue {
 public:
  __aicore__ inline BandEpilogue(const MatmulTensors& tensors, const MatmulArguments& arguments,
                                 const TCubeTiling& tiling)
      : tensors_(tensors), arguments_(arguments), tiling_(tiling) {}

  __aicore__ inline void init(AscendC::TPipe& pipe) {
    core_.init(pipe);
    pipe.InitBuffer(bias_, kStripColumns * sizeof(float));
    pipe.InitBuffer(alpha_, kStripColumns * sizeof(float));
    slope_ = arguments_.slope;
    if (tensors_.alpha != nullptr && !arguments_.alpha_per_column) {
      load_columns(alpha_.Get<float>(), tensors_.alpha, arguments_.alpha_dtype, 0, 1);
      AscendC::PipeBarrier<PIPE_ALL>();
      slope_ = alpha_.Get<float>().GetValue(0);
    }
  }

  // The band's planes of float32 sums start at element `sums` of the scratch area. Their rows are singleCoreN apart.
  __aicore__ inline void finish(const Band& band, int64_t sums) {
    for (int64_t left = 0; left < band.columns; left += kStripColumns) {
      const int64_t column = band.column + left;
      Chunk chunk{0, static_cast<int32_t>(smaller<int64_t>(band.columns - left, kStripColumns))};
      if (adds_bias()) load_columns(bias_.Get<float>(), tensors_.bias, arguments_.bias_dtype, column, chunk.columns);
      if (arguments_.alpha_per_column) {
        load_columns(alpha_.Get<float>(), tensors_.alpha, arguments_.alpha_dtype, column, chunk.columns);
      }
      for (int64_t top = 0; top < band.rows; top += chunk.rows) {
        chunk.rows = static_cast<int32_t>(smaller<int64_t>(band.rows - top, kChunk / chunk.width()));
        finish_chunk(chunk, sums + top * tiling_.singleCoreN + left, band.batch, band.row + top, column);
      }
    }
  }

 private:
  static constexpr int32_t kStripColumns = 512;

  // The cube adds the bias unless it is half precision or must not be scaled with the product.
  __aicore__ inline bool adds_bias() const { return tensors_.bias != nullptr && !tiling_.isBias; }

  __aicore__ inline void load_columns(const Floats& to, GM_ADDR data, int32_t dtype, int64_t first, int32_t count) {
    core_.load(to, Place{data, static_cast<DType>(dtype), first, 0}, Chunk{1, count});
  }

  __aicore__ inline void finish_chunk(const Chunk& chunk, int64_t sums, int64_t batch, int64_t row, int64_t column) {
    const Lanes lanes = core_.lanes(chunk);
    const Floats z = core_.values(), spare = core_.spare();
    if (arguments_.planes == 0) lanes.fill(z, 0.0f);
    for (int32_t plane = 0; plane < arguments_.planes; ++plane, sums += plane_size(arguments_, tiling_)) {
      core_.load(plane == 0 ? z : spare, Place{tensors_.scratch, DType::kFloat32, sums, tiling_.singleCoreN}, chunk);
      if (plane > 0) lanes.add(z, z, spare);
    }
    if (arguments_.scale != 1.0f) lanes.multiply(z, z, arguments_.scale);
    if (adds_bias()) with_each_row<false>(z, z, bias_.Get<float>(), chunk);
    const Place c{tensors_.c, static_cast<DType>(arguments_.c_dtype),
                  batch * arguments_.c_batch_stride + row * arguments_.c_pitch + column, arguments_.c_pitch};
    if (tensors_.c != nullptr && !arguments_.gated) {
      core_.load(spare, c, chunk);
      lanes.multiply(spare, spare, arguments_.beta);
      lanes.add(z, z, spare);
    }
    const auto out_dtype = static_cast<DType>(arguments_.out_dtype);
    const int64_t offset = (batch * tiling_.M + row) * tiling_.N + column;
    if (tensors_.preactivation != nullptr) {
      core_.store(Place{tensors_.preactivation, out_dtype, offset, tiling_.N}, z, chunk);
    }
    activate(z, chunk);
    if (arguments_.gated) {
      core_.load(spare, c, chunk);
      lanes.multiply(z, z, spare);
    }
    core_.store(Place{tensors_.out, out_dtype, offset, tiling_.N}, z, chunk);
  }

  __aicore__ inline void activate(const Floats& z, const Chunk& chunk) {
    const auto activation = static_cast<Activation>(arguments_.activation);
    // Near 0, a product's sigmoid is promised more bits than the half-precision formula has.
    const auto result = activation == Activation::kSigmoid ? DType::kFloat32 : static_cast<DType>(arguments_.out_dtype);
    if (activation != Activation::kPRelu) return core_.activations(chunk).apply(activation, z, result);
    if (arguments_.alpha_per_column) {
      with_each_row<true>(core_.spare(), z, alpha_.Get<float>(), chunk);
    } else {
      core_.lanes(chunk).multiply(core_.spare(), z, slope_);
    }
    core_.activations(chunk).prelu(z, core_.spare());
  }

  // Multiplies each row of `x` by `by_column`, or adds that to it.
  template <bool kMultiply>
  __aicore__ inline void with_each_row(const Floats& out, const Floats& x, const Floats& by_column,
                                       const Chunk& chunk) {
    const int32_t width = chunk.width();
    for (int32_t first = 0; first < chunk.rows * width; first += width) {
      if constexpr (kMultiply) {
        AscendC::Mul(out[first], x[first], by_column, width);
      } else {
        AscendC::Add(out[first], x[first], by_column, width);
      }
    }
    finish_vector_work();
  }

  const MatmulTensors& tensors_;
  const MatmulArguments& arguments_;
  const TCubeTiling& tiling_;
  VectorCore core_;
  AscendC::TBuf<AscendC::TPosition::VECCALC> bias_, alpha_;
  float slope_;
};

}  // namespace fusedops::ascend
