// Arithmetic on float32 arrays in the unified buffer.
#pragma once

#include "kernel_operator.h"

namespace fusedops::ascend {

using Floats = AscendC::LocalTensor<float>;

// Vector instructions may overlap, so one that uses another's result must wait for it.
__aicore__ inline void finish_vector_work() { AscendC::PipeBarrier<PIPE_V>(); }

// Each method works on `count` elements, a multiple of 64, and its result is ready for the next.
class Lanes {
 public:
  __aicore__ inline Lanes(int32_t count, const AscendC::LocalTensor<uint8_t>& mask) : count_(count), mask_(mask) {}

  __aicore__ inline void fill(const Floats& out, float value) const {
    AscendC::Duplicate(out, value, count_);
    finish_vector_work();
  }
  __aicore__ inline void add(const Floats& out, const Floats& x, const Floats& y) const {
    AscendC::Add(out, x, y, count_);
    finish_vector_work();
  }
  __aicore__ inline void add(const Floats& out, const Floats& x, float y) const {
    AscendC::Adds(out, x, y, count_);
    finish_vector_work();
  }
  __aicore__ inline void multiply(const Floats& out, const Floats& x, const Floats& y) const {
    AscendC::Mul(out, x, y, count_);
    finish_vector_work();
  }
  __aicore__ inline void multiply(const Floats& out, const Floats& x, float y) const {
    AscendC::Muls(out, x, y, count_);
    finish_vector_work();
  }
  __aicore__ inline void divide(const Floats& out, const Floats& x, const Floats& y) const {
    AscendC::Div(out, x, y, count_);
    finish_vector_work();
  }
  __aicore__ inline void absolute(const Floats& out, const Floats& x) const {
    AscendC::Abs(out, x, count_);
    finish_vector_work();
  }
  __aicore__ inline void exp(const Floats& out, const Floats& x) const {
    AscendC::Exp(out, x, count_);
    finish_vector_work();
  }
  // NaN passes through both.
  __aicore__ inline void at_most(const Floats& out, const Floats& x, float ceiling) const {
    AscendC::Mins(out, x, ceiling, count_);
    finish_vector_work();
  }
  __aicore__ inline void at_least(const Floats& out, const Floats& x, float floor) const {
    AscendC::Maxs(out, x, floor, count_);
    finish_vector_work();
  }

  // Exact when it widens; rounds to nearest, ties to even, when it narrows.
  template <typename To, typename From>
  __aicore__ inline void convert(const AscendC::LocalTensor<To>& out, const AscendC::LocalTensor<From>& x) const {
    if constexpr (AscendC::IsSameType<To, From>::value) {
      AscendC::Muls(out, x, 1.0f, count_);
    } else if constexpr (AscendC::IsSameType<To, float>::value) {
      AscendC::Cast(out, x, AscendC::RoundMode::CAST_NONE, count_);
    } else {
      AscendC::Cast(out, x, AscendC::RoundMode::CAST_RINT, count_);
    }
    finish_vector_work();
  }

  // Sets the condition for the selects that follow. It is false for NaN.
  __aicore__ inline void compare(const Floats& x, AscendC::CMPMODE relation, float bound) const {
    AscendC::CompareScalar(mask_, x, bound, relation, count_);
    finish_vector_work();
  }
  __aicore__ inline void select(const Floats& out, const Floats& if_true, const Floats& if_false) const {
    AscendC::Select(out, mask_, if_true, if_false, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count_);
    finish_vector_work();
  }
  __aicore__ inline void select(const Floats& out, const Floats& if_true, float if_false) const {
    AscendC::Select(out, mask_, if_true, if_false, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, count_);
    finish_vector_work();
  }

  // out = x * P(x), with P's coefficients given from the highest power down. `out` is not `x`.
  template <typename... Lower>
  __aicore__ inline void times_polynomial(const Floats& out, const Floats& x, float highest, Lower... lower) const {
    multiply(out, x, highest);
    ((add(out, out, lower), multiply(out, out, x)), ...);
  }

 private:
  int32_t count_;
  AscendC::LocalTensor<uint8_t> mask_;
};

}  // namespace fusedops::ascend
