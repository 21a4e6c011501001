// A host model of how an AMD GPU runs a block. It executes the kernels' C++ source, not AMD machine code.
//
// Every thread is a fiber. A wave runs alone until all its lanes reach a barrier, which is the most hostile order
// that the hardware allows: if a barrier is missing, some wave reads LDS too early or overwrites it too soon.
#pragma once

#include <cstddef>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace model {

// Runs `kernel`, which takes one struct, in every thread of the grid. False if HIP would refuse the configuration.
bool run_grid(dim3 grid, dim3 block, const void* kernel, const void* arguments);

// `line` is where the kernel's source has it, so that a test can take one barrier out.
void barrier(int line);

constexpr size_t kExchangeBytes = 128;

struct Exchange {
  alignas(16) char lanes[64][kExchangeBytes];
};

// Waits for every lane of the wave to offer a value, and returns them all.
const Exchange& exchange(const void* value, size_t bytes);

int wave_size();
int compute_units();
int capability();

// Where the operands and results of a 16x16 matrix instruction lie, from AMD's matrix instruction calculator.
enum class LaneLayout { kMfma, kWmmaGfx11, kWmmaGfx12 };

// sums += a * b over the wave. `a` and `b` are this lane's `count` elements of each operand.
void multiply_matrices(LaneLayout layout, const float* a, const float* b, int count, float* sums);

}  // namespace model
