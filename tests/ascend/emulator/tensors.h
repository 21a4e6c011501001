// AscendC's element types, tensors, buffers and queues.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

#include "machine.h"

// Storage only: like the hardware's scalar unit, kernels get no arithmetic on these.
struct half {
  _Float16 value;
};
struct bfloat16_t {
  uint16_t bits;
};

namespace emulator {

inline float widen(float x) { return x; }
inline float widen(half x) { return x.value; }
inline float widen(bfloat16_t x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

// To nearest, ties to even.
inline void narrow(half& out, float x) { out.value = static_cast<_Float16>(x); }
inline void narrow(int32_t& out, float x) {
  out = std::isnan(x) ? 0 : std::lrint(std::clamp<double>(x, INT32_MIN, INT32_MAX));
}
inline void narrow(bfloat16_t& out, float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  out.bits = std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

namespace AscendC {

enum class TPosition { GM, VECIN, VECOUT, VECCALC };

template <typename T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(T* buffer) { emulated_data = buffer; }

  T* emulated_data = nullptr;
};

template <typename T>
class LocalTensor {
 public:
  LocalTensor operator[](uint32_t offset) const { return {emulated_buffer, emulated_offset + offset * kSize}; }

  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return {emulated_buffer, emulated_offset};
  }

  T GetValue(uint32_t index) const {
    emulator::core->begin(PIPE_S);
    return *(*this)[index].emulated_read(1);
  }

  emulator::Span emulated_span(int64_t count) const { return {emulated_buffer, emulated_offset, count * kSize}; }
  const T* emulated_read(int64_t count) const {
    return reinterpret_cast<T*>(emulator::core->read(emulated_span(count)));
  }
  T* emulated_write(int64_t count) const { return reinterpret_cast<T*>(emulator::core->write(emulated_span(count))); }

  static constexpr int64_t kSize = sizeof(T);
  emulator::Buffer* emulated_buffer = nullptr;
  int64_t emulated_offset = 0;
};

template <TPosition kPosition>
class TBuf {
 public:
  template <typename T>
  LocalTensor<T> Get() {
    emulator::require(buffer_ != nullptr, "a TBuf is used before InitBuffer");
    return {buffer_, 0};
  }

 private:
  friend class TPipe;
  emulator::Buffer* buffer_ = nullptr;
};

// EnQue and DeQue make the consumer wait for the producer; FreeTensor and AllocTensor do the reverse.
template <TPosition kPosition, int32_t kDepth>
class TQue {
  static_assert(kPosition == TPosition::VECIN || kPosition == TPosition::VECOUT);
  static constexpr pipe_t kProducer = kPosition == TPosition::VECIN ? PIPE_MTE2 : PIPE_V;
  static constexpr pipe_t kConsumer = kPosition == TPosition::VECIN ? PIPE_V : PIPE_MTE3;
  using Buffer = emulator::Buffer;

 public:
  template <typename T>
  LocalTensor<T> AllocTensor() {
    emulator::require(!free_.empty(), "AllocTensor finds no free buffer");
    return {take(free_, kProducer, Buffer::kAllocated), 0};
  }

  template <typename T>
  bool EnQue(const LocalTensor<T>& tensor) {
    emulator::require(tensor.emulated_buffer->state == Buffer::kAllocated, "EnQue needs a tensor from AllocTensor");
    emulator::require(queued_.size() < kDepth, "EnQue exceeds the queue's depth");
    put(queued_, tensor.emulated_buffer, kProducer, Buffer::kQueued);
    return true;
  }

  template <typename T>
  LocalTensor<T> DeQue() {
    emulator::require(!queued_.empty(), "DeQue finds the queue empty");
    return {take(queued_, kConsumer, Buffer::kDequeued), 0};
  }

  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor) {
    const Buffer::State state = tensor.emulated_buffer->state;
    emulator::require(state == Buffer::kAllocated || state == Buffer::kDequeued, "FreeTensor needs a tensor in use");
    put(free_, tensor.emulated_buffer, kConsumer, Buffer::kFree);
  }

 private:
  friend class TPipe;

  Buffer* take(std::vector<Buffer*>& from, pipe_t waiter, Buffer::State state) {
    Buffer* buffer = from.front();
    from.erase(from.begin());
    emulator::core->wait(waiter, buffer->signal);
    buffer->state = state;
    return buffer;
  }

  void put(std::vector<Buffer*>& to, Buffer* buffer, pipe_t signaller, Buffer::State state) {
    emulator::require(std::count(owned_.begin(), owned_.end(), buffer), "a tensor goes to another queue than its own");
    buffer->signal = emulator::core->signal(signaller);
    buffer->state = state;
    to.push_back(buffer);
  }

  std::vector<Buffer*> owned_, free_, queued_;
};

class TPipe {
 public:
  template <TPosition kPosition, int32_t kDepth>
  bool InitBuffer(TQue<kPosition, kDepth>& queue, uint8_t count, uint32_t bytes) {
    for (int i = 0; i < count; ++i) queue.owned_.push_back(emulator::core->allocate(bytes, emulator::Buffer::kFree));
    queue.free_ = queue.owned_;
    emulator::launch.fewest_queue_buffers = std::min<int64_t>(emulator::launch.fewest_queue_buffers, count);
    return true;
  }

  template <TPosition kPosition>
  bool InitBuffer(TBuf<kPosition>& buffer, uint32_t bytes) {
    buffer.buffer_ = emulator::core->allocate(bytes, emulator::Buffer::kScratch);
    return true;
  }
};

}  // namespace AscendC
