// From integer codes to wgmma's A operand: (code - zero) * scale, with the difference exact and one rounding.
#pragma once

#include "../../common/pack.cuh"

namespace fusedops::hopper {

// A thread holds two columns of the weight. Codes are never converted: their bits are read as a number that is
// linear in the code, and one multiply-add makes that the difference from the zero point.
//   float16:  under the exponent of 1024, a mantissa counts in ones.
//   bfloat16: the mantissa is too short for that, but under an exponent of 0 a whole byte counts in steps of 2^-133.
//             The largest factor brings those to 2^-6, and the scale makes up the rest.
// The second column's 4-bit codes stay in the high nibbles, where they count 16 times as much.
template <typename T, int kBits>
class Decoder {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

 public:
  // The two columns' scales, then their zero points.
  __device__ explicit Decoder(uint2 group) : scales_(bits_as<Pair>(group.x)) {
    const Pair zeros = bits_as<Pair>(group.y);
    if constexpr (kIsHalf) {
      offsets_ = __hsub2(bits_as<Pair>(kBits == 4 ? 0xd400e400u : 0xe400e400u), zeros);  // -1024, and -64 or -1024
    } else {
      offsets_ = __hmul2(zeros, bits_as<Pair>(0xbc80bc80u));   // -2^-6
      scales_ = __hmul2(scales_, bits_as<Pair>(0x42804280u));  // 2^6
    }
  }

  // 16 of K, from kBits / 4 words.
  __device__ __forceinline__ void decode(uint32_t (&fragment)[4], const uint32_t* words) const {
    constexpr uint32_t kExponents = kIsHalf ? 0x64006400 : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool second = i % 2, high_nibble = kBits == 4 && second;
      uint32_t bits;
      if constexpr (kBits == 4) {
        asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // a & b | c
            : "=r"(bits)
            : "r"(words[0] >> i / 2 * 8), "r"(0x000f000f << 4 * second), "r"(kExponents));
      } else {
        bits = __byte_perm(words[i / 2], kExponents, second ? 0x5351 : 0x5250);
      }
      // 2^-4 or 1 in float16; 2^123 or 2^127 in bfloat16.
      const uint32_t factor = kIsHalf ? (high_nibble ? 0x2c002c00 : 0x3c003c00) : high_nibble ? 0x7d007d00 : 0x7f007f00;
      const Pair difference = __hfma2(bits_as<Pair>(bits), bits_as<Pair>(factor), both(offsets_, second));
      fragment[i] = bits_as<uint32_t>(__hmul2(difference, both(scales_, second)));
    }
  }

 private:
  static __device__ __forceinline__ Pair both(Pair pair, bool second) {
    return second ? Pair(pair.y, pair.y) : Pair(pair.x, pair.x);
  }

  Pair scales_, offsets_;
};

}  // namespace fusedops::hopper
