// Float16 copies of a TF32 product's operands, which a pass of their own writes. float16 has TF32's eleven bits, so a
// line (a row of A or a column of B) loses only the values that are too far under its largest.
#pragma once

#include "../launch.h"

namespace fusedops::hopper {

// The magnitudes are those of the scaled line.
struct alignas(16) LineNote {
  float unit;  // what a scaled 1 is worth: a power of two
  float largest;
  float loss;  // bounds the summed errors of the values under float16's normal range; NaN if the line has an infinity
};

// Each matrix has a multiple of this many notes. Those past its lines describe zeros.
constexpr int kNotesUnit = 256;

struct LineNotes {
  LineNote* data;
  int64_t batch_stride;

  __device__ LineNote* of(int batch) const { return data + batch * batch_stride; }
};

struct NarrowOperand {
  Operand copy;  // dense along the same axis as its source
  LineNotes notes;
};

// Both operands must be aligned.
Status narrow(const Launch& launch, const Job& job, NarrowOperand& a, NarrowOperand& b);

}  // namespace fusedops::hopper
