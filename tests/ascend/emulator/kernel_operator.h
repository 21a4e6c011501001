// A strict CPU emulation of the AscendC calls that our kernels use, with the limits documented for Atlas A2 and A3.
// Only the overloads and element types that those chips have, and that we need, exist here.
#pragma once

#include <bit>
#include <cstring>

#include "tensors.h"

#define __aicore__
#define __global__
#define __gm__
#define GM_ADDR uint8_t*

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY, KERNEL_TYPE_MIX_AIC_1_2 };
#define KERNEL_TASK_TYPE_DEFAULT(type) \
  emulator::require(emulator::launch.is_mixed == (type == KERNEL_TYPE_MIX_AIC_1_2), "launched as another kernel type")

inline uint8_t* GetSysWorkSpacePtr() { return emulator::launch.system_workspace; }

namespace AscendC {

enum class RoundMode { CAST_NONE, CAST_RINT };
enum class CMPMODE { LT, GT };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

template <typename T, typename U>
using IsSameType = std::is_same<T, U>;

struct DataCopyExtParams {
  uint16_t blockCount;
  uint32_t blockLen, srcStride, dstStride, rsv;
};

template <typename T>
struct DataCopyPadExtParams {};

}  // namespace AscendC

namespace emulator {

using Floats = AscendC::LocalTensor<float>;

inline void begin_vector_pass() {
  core->begin(PIPE_V);
  ++launch.vector_passes;
}

// One vector instruction: out[i] = function(i, sources[i]...).
template <typename T, typename Function, typename... Sources>
void map(const AscendC::LocalTensor<T>& out, int64_t count, Function function, const Sources&... sources) {
  require(count > 0, "a vector instruction needs a positive count");
  [[maybe_unused]] const auto require_all_or_no_overlap = [to = out.emulated_span(count)](Span from) {
    const bool apart = to.offset + to.bytes <= from.offset || from.offset + from.bytes <= to.offset;
    const bool same = to.offset == from.offset && to.bytes == from.bytes;
    require(to.buffer != from.buffer || apart || same, "source and destination overlap in part");
  };
  (require_all_or_no_overlap(sources.emulated_span(count)), ...);
  const auto run = [&](const auto*... from) {
    T* to = out.emulated_write(count);
    for (int64_t i = 0; i < count; ++i) to[i] = function(i, from[i]...);
  };
  run(sources.emulated_read(count)...);
}

template <typename T, typename Function, typename... Sources>
void elementwise(const AscendC::LocalTensor<T>& out, int64_t count, Function function, const Sources&... sources) {
  begin_vector_pass();
  map(out, count, [&](int64_t, auto... values) { return function(values...); }, sources...);
}

template <typename... Sources>
void select(const Floats& out, const AscendC::LocalTensor<uint8_t>& mask, int64_t count, float scalar,
            const Sources&... sources) {
  begin_vector_pass();
  const uint8_t* bits = mask.emulated_read((count + 7) / 8);
  const auto pick = [&](int64_t i, float if_true, auto... if_false) {
    return bits[i / 8] >> i % 8 & 1 ? if_true : std::array{if_false..., scalar}[0];
  };
  map(out, count, pick, sources...);
}

// Calls `copy_row` with each row's place in the unified buffer, where rows take whole blocks, and in global memory.
template <typename T, typename CopyRow>
void for_each_row(const AscendC::LocalTensor<T>& local, const AscendC::GlobalTensor<T>& global,
                  const AscendC::DataCopyExtParams& copy, int64_t local_gap, int64_t global_gap, CopyRow copy_row) {
  require(copy.blockCount >= 1 && copy.blockCount <= 4095, "DataCopyPad takes 1 to 4,095 rows");
  require(copy.blockLen >= 1 && copy.blockLen <= 2097151, "DataCopyPad takes rows of 1 to 2,097,151 bytes");
  require(copy.blockLen % sizeof(T) == 0, "DataCopyPad takes rows of whole elements");
  const int64_t padded = (copy.blockLen + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  for (int64_t row = 0; row < copy.blockCount; ++row) {
    copy_row(Span{local.emulated_buffer, local.emulated_offset + row * (padded + local_gap * kBlockBytes), padded},
             reinterpret_cast<uint8_t*>(global.emulated_data) + row * (copy.blockLen + global_gap));
  }
}

// Div's accuracy is not documented for these chips, so assume the less accurate of the two neighbours can come out.
inline float divide_toward_zero(float x, float y) {
  const float nearest = x / y;
  return std::isfinite(nearest) && std::abs(nearest) > std::abs(double{x} / y) ? std::nextafter(nearest, 0.0f)
                                                                               : nearest;
}

// Nor is Exp's. Assume an error of 2^-19, which is 16 to 32 ulp, on either side.
inline float inexact_exp(float x) {
  return static_cast<float>(std::exp(double{x}) * (1 + (std::bit_cast<uint32_t>(x) % 3 ? 0x1p-19 : -0x1p-19)));
}

}  // namespace emulator

namespace AscendC {

using emulator::Floats;

inline int64_t GetBlockIdx() { return emulator::core->index; }

template <pipe_t kPipe>
void PipeBarrier() {
  static_assert(kPipe != PIPE_S);
  emulator::core->barrier(kPipe);
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from, const DataCopyExtParams& copy,
                 const DataCopyPadExtParams<T>&) {
  emulator::core->begin(PIPE_MTE2);
  emulator::for_each_row(to, from, copy, copy.dstStride, copy.srcStride, [&](emulator::Span local, uint8_t* global) {
    uint8_t* row = emulator::core->write(local);
    emulator::core->read_global(global, copy.blockLen);
    std::memset(row, 0xFF, local.bytes);
    std::memcpy(row, global, copy.blockLen);
  });
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from, const DataCopyExtParams& copy) {
  emulator::core->begin(PIPE_MTE3);
  emulator::for_each_row(from, to, copy, copy.srcStride, copy.dstStride, [&](emulator::Span local, uint8_t* global) {
    emulator::core->write_global(global, copy.blockLen);
    std::memcpy(global, emulator::core->read(local), copy.blockLen);
  });
}

inline void Duplicate(const Floats& out, float value, int32_t count) {
  emulator::elementwise(out, count, [=] { return value; });
}
inline void Abs(const Floats& out, const Floats& x, int32_t count) {
  emulator::elementwise(out, count, [](float x) { return std::abs(x); }, x);
}
inline void Add(const Floats& out, const Floats& x, const Floats& y, int32_t count) {
  emulator::elementwise(out, count, [](float x, float y) { return x + y; }, x, y);
}
inline void Mul(const Floats& out, const Floats& x, const Floats& y, int32_t count) {
  emulator::elementwise(out, count, [](float x, float y) { return x * y; }, x, y);
}
inline void Div(const Floats& out, const Floats& x, const Floats& y, int32_t count) {
  emulator::elementwise(out, count, emulator::divide_toward_zero, x, y);
}
inline void Adds(const Floats& out, const Floats& x, float y, int32_t count) {
  emulator::elementwise(out, count, [=](float x) { return x + y; }, x);
}
inline void Muls(const Floats& out, const Floats& x, float y, int32_t count) {
  emulator::elementwise(out, count, [=](float x) { return x * y; }, x);
}
inline void Exp(const Floats& out, const Floats& x, int32_t count) {
  emulator::elementwise(out, count, emulator::inexact_exp, x);
}
inline void Mins(const Floats& out, const Floats& x, float y, int32_t count) {
  emulator::elementwise(out, count, [=](float x) { return x > y ? y : x; }, x);
}
inline void Maxs(const Floats& out, const Floats& x, float y, int32_t count) {
  emulator::elementwise(out, count, [=](float x) { return x < y ? y : x; }, x);
}

template <typename To, typename From>
void Cast(const LocalTensor<To>& out, const LocalTensor<From>& x, RoundMode mode, uint32_t count) {
  constexpr bool kWidens = std::is_same_v<To, float>;
  static_assert(!std::is_same_v<To, From>, "a Cast from float to float rounds to an integer");
  emulator::require((mode == RoundMode::CAST_NONE) == kWidens, "this Cast does not take that RoundMode");
  const auto convert = [](From value) {
    To result;
    if constexpr (kWidens) {
      result = emulator::widen(value);
    } else {
      emulator::narrow(result, value);
    }
    return result;
  };
  emulator::elementwise(out, count, convert, x);
}

inline void CompareScalar(const LocalTensor<uint8_t>& mask, const Floats& x, float y, CMPMODE mode, uint32_t count) {
  emulator::require(count * sizeof(float) % 256 == 0, "CompareScalar takes a multiple of 256 bytes");
  emulator::begin_vector_pass();
  const float* values = x.emulated_read(count);
  uint8_t* bits = mask.emulated_write(count / 8);
  std::memset(bits, 0, count / 8);
  for (uint32_t i = 0; i < count; ++i) bits[i / 8] |= (mode == CMPMODE::LT ? values[i] < y : values[i] > y) << i % 8;
}

inline void Select(const Floats& out, const LocalTensor<uint8_t>& mask, const Floats& if_true, const Floats& if_false,
                   SELMODE mode, uint32_t count) {
  emulator::require(mode == SELMODE::VSEL_TENSOR_TENSOR_MODE, "Select's mode does not match its operands");
  emulator::select(out, mask, count, 0.0f, if_true, if_false);
}

inline void Select(const Floats& out, const LocalTensor<uint8_t>& mask, const Floats& if_true, float if_false,
                   SELMODE mode, uint32_t count) {
  emulator::require(mode == SELMODE::VSEL_TENSOR_SCALAR_MODE, "Select's mode does not match its operands");
  emulator::select(out, mask, count, if_false, if_true);
}

}  // namespace AscendC
