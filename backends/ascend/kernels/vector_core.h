// One vector core's buffers, and the double-buffered copies between them and global memory.
#pragma once

#include "activations.h"

namespace fusedops::ascend {

constexpr int32_t kChunk = 4096;       // elements worked on at a time
constexpr int32_t kLaneMultiple = 64;  // CompareScalar takes whole groups of 256 bytes

template <typename T>
__aicore__ inline T smaller(T x, T y) {
  return x < y ? x : y;
}

template <typename T>
__aicore__ inline T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor != 0);
}

template <typename T>
__aicore__ inline AscendC::GlobalTensor<T> global_tensor(GM_ADDR data, int64_t offset) {
  AscendC::GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(data) + offset);
  return tensor;
}

// The shape of a chunk. In the unified buffer its rows are padded to width(); what the padding holds is never stored.
struct Chunk {
  int32_t rows, columns;

  __aicore__ inline int32_t width() const { return ceil_div(columns, kLaneMultiple) * kLaneMultiple; }
};

// Where a chunk lies in global memory, in elements.
struct Place {
  GM_ADDR data;
  DType dtype;
  int64_t offset, pitch;
};

class VectorCore {
 public:
  __aicore__ inline void init(AscendC::TPipe& pipe) {
    pipe.InitBuffer(incoming_, kQueueBuffers, kChunk * sizeof(float));
    pipe.InitBuffer(outgoing_, kQueueBuffers, kChunk * sizeof(float));
    pipe.InitBuffer(values_, kChunk * sizeof(float));
    pipe.InitBuffer(temporaries_, Activations::kTemporaries * kChunk * sizeof(float));
    pipe.InitBuffer(mask_, kChunk / 8);
  }

  __aicore__ inline Floats values() { return values_.Get<float>(); }
  // Free for the caller except during Activations::apply.
  __aicore__ inline Floats spare() { return temporaries_.Get<float>(); }
  __aicore__ inline Lanes lanes(const Chunk& chunk) { return Lanes(chunk.rows * chunk.width(), mask_.Get<uint8_t>()); }
  __aicore__ inline Activations activations(const Chunk& chunk) { return Activations(lanes(chunk), spare(), kChunk); }

  __aicore__ inline void load(const Floats& to, const Place& from, const Chunk& chunk) {
    if (from.dtype == DType::kFloat16) load_as<half>(to, from, chunk);
    if (from.dtype == DType::kBFloat16) load_as<bfloat16_t>(to, from, chunk);
    if (from.dtype == DType::kFloat32) load_as<float>(to, from, chunk);
  }

  __aicore__ inline void store(const Place& to, const Floats& from, const Chunk& chunk) {
    if (to.dtype == DType::kFloat16) store_as<half>(to, from, chunk);
    if (to.dtype == DType::kBFloat16) store_as<bfloat16_t>(to, from, chunk);
    if (to.dtype == DType::kFloat32) store_as<float>(to, from, chunk);
  }

 private:
  static constexpr uint8_t kQueueBuffers = 2;

  // DataCopyPad counts the gap between rows in bytes in global memory, and in 32-byte blocks in the unified buffer.
  template <typename T, bool kInward>
  __aicore__ inline AscendC::DataCopyExtParams copy_of(const Place& place, const Chunk& chunk) {
    constexpr int64_t kSize = sizeof(T);
    const auto global_gap = static_cast<uint32_t>(chunk.rows > 1 ? (place.pitch - chunk.columns) * kSize : 0);
    const auto local_gap = static_cast<uint32_t>((chunk.width() - chunk.columns) * kSize / 32);
    return AscendC::DataCopyExtParams(static_cast<uint16_t>(chunk.rows), static_cast<uint32_t>(chunk.columns * kSize),
                                      kInward ? global_gap : local_gap, kInward ? local_gap : global_gap, 0);
  }

  template <typename T>
  __aicore__ inline void load_as(const Floats& to, const Place& from, const Chunk& chunk) {
    AscendC::LocalTensor<T> buffer = incoming_.AllocTensor<T>();
    AscendC::DataCopyPad(buffer, global_tensor<T>(from.data, from.offset), copy_of<T, true>(from, chunk),
                         AscendC::DataCopyPadExtParams<T>());
    incoming_.EnQue(buffer);
    buffer = incoming_.DeQue<T>();
    lanes(chunk).convert(to, buffer);
    incoming_.FreeTensor(buffer);
  }

  template <typename T>
  __aicore__ inline void store_as(const Place& to, const Floats& from, const Chunk& chunk) {
    AscendC::LocalTensor<T> buffer = outgoing_.AllocTensor<T>();
    lanes(chunk).convert(buffer, from);
    outgoing_.EnQue(buffer);
    buffer = outgoing_.DeQue<T>();
    AscendC::DataCopyPad(global_tensor<T>(to.data, to.offset), buffer, copy_of<T, false>(to, chunk));
    outgoing_.FreeTensor(buffer);
  }

  AscendC::TQue<AscendC::TPosition::VECIN, 1> incoming_;
  AscendC::TQue<AscendC::TPosition::VECOUT, 1> outgoing_;
  AscendC::TBuf<AscendC::TPosition::VECCALC> values_, temporaries_, mask_;
};

}  // namespace fusedops::ascend
