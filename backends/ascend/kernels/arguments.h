// What the host passes to each kernel, by value, so that a launch copies nothing and a captured graph keeps it.
// ops/_native/ascend/arguments.py mirrors these layouts. CANN pastes the structs' text into its generated launcher, so
// they stay in the global namespace and use only built-in types and literal array sizes.
#pragma once

#include <cstdint>

// Strides and pitches count elements. The outputs are dense [batch, M, N].
struct MatmulArguments {
  int64_t batch;
  int64_t depth;  // K, which may be 0. The tiling's K is that of one slice
  int64_t a_batch_stride;
  int64_t b_batch_stride;
  int64_t c_batch_stride;
  int64_t c_pitch;
  int32_t a_pitch;
  int32_t b_pitch;
  int32_t transpose_a;
  int32_t transpose_b;
  int32_t planes;     // separate sums that the slices of K are dealt into
  int32_t cores;      // vector cores that share the batch's blocks
  int32_t band_rows;  // rows of a block that a plane of one core's scratch area holds
  int32_t activation;
  int32_t gated;  // c multiplies the activation's result, and is not added to z
  int32_t alpha_per_column;
  int32_t bias_dtype;
  int32_t alpha_dtype;
  int32_t c_dtype;
  int32_t out_dtype;
  float scale;
  float beta;
  float slope;  // PReLU's slope where there is no alpha tensor
  int32_t tiling[50];
};

// out = activation(x), or with no activation x + y, over dense arrays. Where y is absent, `addend` stands for it.
struct ElementwiseArguments {
  int64_t count;
  int32_t cores;
  int32_t activation;
  int32_t x_dtype;
  int32_t y_dtype;
  int32_t out_dtype;
  float addend;
};
