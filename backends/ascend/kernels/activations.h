// The activation functions, on float32 arrays.
//
// For a float32 result they are built from adds, multiplies and one divide: CANN's Tanh loses relative accuracy near 0,
// and it states no accuracy for Exp on these chips. A result that is rounded to half precision needs only 16 bits, and
// a fraction of the passes. The polynomials are minimax fits of the relative error.
#pragma once

#include "../../common/abi.h"
#include "lanes.h"

namespace fusedops::ascend {

class Activations {
 public:
  static constexpr int32_t kTemporaries = 4;

  // `temporaries` holds kTemporaries arrays, `stride` elements apart.
  __aicore__ inline Activations(const Lanes& lanes, const Floats& temporaries, int32_t stride)
      : v_(lanes), p_(temporaries), q_(temporaries[stride]), r_(temporaries[2 * stride]), s_(temporaries[3 * stride]) {}

  // In place, as accurately as `result` needs. PReLU has a method of its own.
  __aicore__ inline void apply(Activation activation, const Floats& z, DType result) const {
    const bool for_half = result != DType::kFloat32;
    if (activation == Activation::kRelu) relu(z);
    if (activation == Activation::kGelu) gelu(z);
    if (activation == Activation::kTanh) for_half ? tanh_for_half(z) : tanh(z);
    if (activation == Activation::kSigmoid) for_half ? sigmoid_for_half(z, z) : sigmoid(z, z);
    if (activation == Activation::kSilu) times_sigmoid(z, z, for_half);
    if (activation == Activation::kGeluTanh) {  // z * sigmoid(z * (linear + cubic * z^2))
      v_.multiply(s_, z, z);
      v_.multiply(s_, s_, 0.0713548163f);
      v_.add(s_, s_, 1.59576912f);
      v_.multiply(s_, s_, z);
      times_sigmoid(z, s_, for_half);
    }
  }

  // A select, not a maximum: slopes may be negative, above 1 or not finite.
  __aicore__ inline void prelu(const Floats& z, const Floats& slope_times_z) const {
    v_.compare(z, AscendC::CMPMODE::GT, 0.0f);
    v_.select(z, z, slope_times_z);
  }

 private:
  __aicore__ inline void relu(const Floats& z) const {
    v_.fill(p_, 0.0f);
    v_.compare(z, AscendC::CMPMODE::LT, 0.0f);
    v_.select(z, p_, z);
  }

  // p = exp(p) for p <= 0, as 2^n * exp(remainder). Overwrites q and r.
  __aicore__ inline void exponentiate_p() const {
    constexpr float kRounder = 12582912.0f;  // adding 1.5 * 2^23 drops a fraction
    v_.at_least(p_, p_, -110.0f);            // the result is 0 from here down
    v_.multiply(q_, p_, 1.44269504f);
    v_.add(q_, q_, kRounder);
    v_.add(q_, q_, -kRounder);
    v_.multiply(r_, q_, -0.693359375f);  // ln 2 in two parts, the first short enough to multiply exactly
    v_.add(p_, p_, r_);
    v_.multiply(r_, q_, 2.12194440e-4f);
    v_.add(p_, p_, r_);
    v_.times_polynomial(r_, p_, 0.00138144335f, 0.00836879667f, 0.0416683964f, 0.166665196f, 0.49999994f, 1.0f);
    v_.add(r_, r_, 1.0f);
    // 2^(n + 64) is assembled from its exponent bits. Scaling back last rounds a subnormal result only once.
    v_.add(q_, q_, 127.0f + 64.0f);
    v_.multiply(q_, q_, 8388608.0f);
    v_.convert(p_.ReinterpretCast<int32_t>(), q_);
    v_.multiply(p_, p_, r_);
    v_.multiply(p_, p_, 5.42101086e-20f);
  }

  // p = exp(-rate * |z|), which cannot overflow.
  __aicore__ inline void decay_into_p(const Floats& z, float rate) const {
    v_.absolute(p_, z);
    v_.multiply(p_, p_, -rate);
    exponentiate_p();
  }

  __aicore__ inline void one_minus(const Floats& out, const Floats& x) const {
    v_.multiply(out, x, -1.0f);
    v_.add(out, out, 1.0f);
  }

  __aicore__ inline void sigmoid(const Floats& out, const Floats& z) const {
    decay_into_p(z, 1.0f);
    v_.add(q_, p_, 1.0f);
    v_.compare(z, AscendC::CMPMODE::LT, 0.0f);
    v_.select(p_, p_, 1.0f);
    v_.divide(out, p_, q_);
  }

  // Both sides of 1 / (1 + exp(-z)) are scaled by exp(-7), so that nothing overflows while bfloat16 has a result.
  __aicore__ inline void sigmoid_for_half(const Floats& out, const Floats& z) const {
    constexpr float kScale = 9.11881966e-4f;
    v_.multiply(p_, z, -1.0f);
    v_.add(p_, p_, -7.0f);
    v_.exp(p_, p_);
    v_.add(p_, p_, kScale);
    v_.fill(q_, kScale);
    v_.divide(out, q_, p_);
  }

  __aicore__ inline void times_sigmoid(const Floats& z, const Floats& argument, bool for_half) const {
    for_half ? sigmoid_for_half(s_, argument) : sigmoid(s_, argument);
    v_.multiply(z, z, s_);
  }

  // z * P(z^2) / Q(z^2) is within 2^-17 of tanh up to 6, from where on both round to 1.
  __aicore__ inline void tanh_for_half(const Floats& z) const {
    v_.at_most(z, z, 6.0f);
    v_.at_least(z, z, -6.0f);
    v_.multiply(r_, z, z);
    v_.add(p_, r_, 75.8177621f);
    v_.multiply(p_, p_, r_);
    v_.add(p_, p_, 660.253684f);
    v_.multiply(p_, p_, z);
    v_.times_polynomial(q_, r_, 0.037153217f, 11.6278399f, 295.870845f);
    v_.add(q_, q_, 660.258522f);
    v_.divide(z, p_, q_);
  }

  __aicore__ inline void tanh(const Floats& z) const {
    decay_into_p(z, 2.0f);
    one_minus(q_, p_);
    v_.add(p_, p_, 1.0f);
    v_.divide(p_, q_, p_);
    v_.multiply(q_, p_, -1.0f);
    v_.compare(z, AscendC::CMPMODE::LT, 0.0f);
    v_.select(p_, q_, p_);
    // That ratio cancels near 0. Under 0.75 it gives way to z * (1 + z^2 * P(z^2)), which also keeps a zero's sign.
    v_.multiply(q_, z, z);
    v_.times_polynomial(r_, q_, 0.00174414634f, -0.00766923418f, 0.0214594416f, -0.0538948029f, 0.133327201f,
                        -0.333333164f);
    v_.add(r_, r_, 1.0f);
    v_.multiply(r_, r_, z);
    v_.compare(q_, AscendC::CMPMODE::LT, 0.75f * 0.75f);
    v_.select(z, r_, p_);
  }

  // The normal distribution's tail beyond |z| is exp(-z^2 / 2) * t * P(t), with t = 1 / (1 + 0.3 |z|).
  __aicore__ inline void gelu(const Floats& z) const {
    v_.absolute(p_, z);
    v_.multiply(p_, p_, 0.3f);
    v_.add(p_, p_, 1.0f);
    v_.fill(q_, 1.0f);
    v_.divide(q_, q_, p_);
    v_.times_polynomial(s_, q_, 0.0354237035f, -0.156158313f, 0.204556569f, -0.052033823f, 0.127691671f, 0.100175977f,
                        0.120712131f, 0.119632006f);
    v_.multiply(p_, z, z);
    v_.multiply(p_, p_, -0.5f);
    exponentiate_p();
    v_.multiply(p_, p_, s_);
    one_minus(q_, p_);
    v_.compare(z, AscendC::CMPMODE::LT, 0.0f);
    v_.select(p_, p_, q_);
    v_.multiply(z, z, p_);
  }

  Lanes v_;
  Floats p_, q_, r_, s_;
};

}  // namespace fusedops::ascend
