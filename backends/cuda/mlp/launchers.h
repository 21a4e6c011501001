// What the files of chain kernels share on the host.
#pragma once

#include <algorithm>

#include "../../common/mlp_abi.h"
#include "../launch.h"

namespace fusedops::mlp {

inline int widest_layer(const Mlp& mlp) {
  return std::max_element(mlp.layers, mlp.layers + mlp.depth, [](auto& a, auto& b) { return a.n < b.n; })->n;
}

// The most shared memory that a block may have; 0 if the card cannot be asked.
inline int shared_limit_of(int device) {
  int bytes = 0;
  return status_of(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) ? 0 : bytes;
}

// Whether few_rows.cu can run the forward pass, with no more blocks than the card has multiprocessors.
bool has_few_rows(const Mlp& mlp, const Matrix& x, const Card& card);

Status launch_few_rows(const Launch& launch, const Mlp& mlp, const Matrix& x, const MlpResults* results);

}  // namespace fusedops::mlp
