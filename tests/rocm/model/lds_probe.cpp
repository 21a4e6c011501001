// Reports the LDS addresses that the GEMM's own loader and fragment reads touch, for the bank-conflict test.
#include "rocm/matrix_core_hip.h"
#include "rocm/operand_loader_hip.h"

namespace fusedops::rocm {
namespace {

constexpr int kLines = 128, kTileBytes = kLines * kLineBytes;

template <typename T>
int read_offset(int fragment, int step, int lane) {
  alignas(16) static uint32_t tile[kTileBytes / 4];
  for (int chunk = 0; chunk < kTileBytes / kPackBytes; ++chunk) tile[chunk * 4] = chunk * kPackBytes;
  const auto read = MatrixCore<T>::read_rows(reinterpret_cast<char*>(tile), fragment * kFragment, step, lane);
  return *reinterpret_cast<const uint32_t*>(&read);
}

template <typename T>
int write_offsets(int thread, bool k_dense, int* offsets) {
  alignas(16) static char source[kTileBytes], tile[kTileBytes];
  memset(source, 1, kTileBytes);
  memset(tile, 0, kTileBytes);
  const Operand operand{source, kLines, 0, k_dense ? kTileDepth<T> : 1, k_dense ? 1 : kLines, k_dense};
  threadIdx.x = thread;
  OperandLoader<T, kLines> loader(operand, 0, 0, 0);
  loader.gather(kTileDepth<T>);
  loader.prefetch(kTileDepth<T>);
  loader.deposit(tile);
  int stores = 0;  // one for each line that the thread wrote to
  for (const char* line = tile; line < tile + kTileBytes; line += kLineBytes) {
    if (const void* written = memchr(line, 1, kLineBytes)) offsets[stores++] = static_cast<const char*>(written) - tile;
  }
  return stores;
}

}  // namespace

FUSEDOPS_EXPORT int probe_read(bool half, int fragment, int step, int lane) {
  return (half ? read_offset<__half> : read_offset<float>)(fragment, step, lane);
}

FUSEDOPS_EXPORT int probe_writes(bool half, int thread, bool k_dense, int* offsets) {
  return (half ? write_offsets<__half> : write_offsets<float>)(thread, k_dense, offsets);
}

}  // namespace fusedops::rocm
