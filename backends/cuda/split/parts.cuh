// float32 on float16 tensor cores. A line (a row of A or a column of B) is scaled, a block of K at a time, by a power
// of two and split into high + low, and three products stand for one. docs/numerics.md has the argument.
#pragma once

#include "../ptx.cuh"

namespace fusedops::split {

constexpr int kBlockK = 64;

// Scaling puts a block's largest value in [2^14, 2^15), near the top of float16's range.
constexpr int kScaledTop = 14;

// B's low part is stored times this, and meets A's high part divided by it. That widens B's range.
constexpr float kLowGain = 1024.0f;

// Splitting costs a value at most 2^-20 of itself if it is within 2^spread of its block's largest. A block with smaller
// values is lossy, and each of them may be off by `loss` once scaled.
struct Side {
  int spread;
  float loss;
};
constexpr Side kRow{18, 0x1.8p-25f}, kCol{27, 0x1p-34f};

// Each side's units carry this factor, so that what their product loses to underflow is far under float32's least step.
constexpr float kHeadroom = 0x1p24f;

// The scale of one block of a line. That of an infinite or a vast value makes the results that it enters not finite.
struct Scale {
  static constexpr uint32_t kBinade = 1 << 23, kOne = 127 * kBinade;

  uint32_t top;  // the bits of a power of two

  // `largest` need only have the exponent of the block's largest magnitude.
  static __device__ Scale of(uint32_t largest) { return {max(largest & 0x7f800000, (kRow.spread + 1) * kBinade)}; }

  __device__ float gain() const { return __uint_as_float(2 * kOne + kScaledTop * kBinade - top); }
  // What a scaled 1 is worth.
  __device__ float unit() const { return __uint_as_float(top) * (kHeadroom / (1 << kScaledTop)); }
  // Never under the least normal number. In integers, since ptxas 13.0 can fold a product by a power of two and a
  // shift of its bits into zero.
  __device__ uint32_t binades_down(int count) const { return max(top, (count + 1) * kBinade) - count * kBinade; }
};

// The smallest magnitude seen that is not zero, among kLanes neighbouring lanes. NaN does not count: it survives a
// split.
template <int kLanes>
class Smallest {
 public:
  __device__ void include(float value, uint32_t two = 2) { order_ = min(order_, order(__float_as_uint(value), two)); }
  __device__ bool is_own_below(uint32_t bits) const { return order_ < order(bits); }  // in this lane alone
  __device__ bool is_below(uint32_t bits) const { return in_any_lane(is_own_below(bits)); }
  __device__ bool exists() const { return in_any_lane(order_ != order(0)); }

 private:
  // Drops the sign and wraps zero round to the top.
  static __device__ uint32_t order(uint32_t bits, uint32_t two = 2) { return bits * two - 1; }
  static __device__ bool in_any_lane(bool vote) {
    return __ballot_sync(kWholeWarp, vote) & ((1u << kLanes) - 1) << threadIdx.x % 32 / kLanes * kLanes;
  }

  uint32_t order_ = ~0u;
};

// Two values' parts, each a pair of float16.
__device__ __forceinline__ void split_pair(float first, float second, float gain, uint32_t& high, uint32_t& low,
                                           float low_gain = 1.0f) {
  first *= gain, second *= gain;
  high = pack<__half>(first, second);
  const float2 kept = unpack_float16(high);
  low = pack<__half>((first - kept.x) * low_gain, (second - kept.y) * low_gain);
}

// Where byte `byte` of row `row` lies in a slab of 128-byte rows, as TMA and wgmma swizzle it.
__device__ __forceinline__ uint32_t in_slab(uint32_t row, uint32_t byte) { return row * 128 + (byte ^ row % 8 * 16); }

}  // namespace fusedops::split
