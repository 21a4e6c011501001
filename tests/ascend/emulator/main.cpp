// Runs one launch:  emulator KERNEL CUBE_CORES BLOCKS ARGUMENTS TENSOR...
// ARGUMENTS and each TENSOR name a file that is mapped as global memory; "-" is a null pointer.
// Prints what the launch used as JSON, or exits with status 1 and the rule that it broke.
#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <span>
#include <string_view>

#include "elementwise.cpp"
#include "faulty_kernels.h"
#include "matmul_bfloat16.cpp"
#include "matmul_float16.cpp"
#include "matmul_float32.cpp"

namespace {

using emulator::launch;
using emulator::require;
using Memory = std::span<uint8_t>;

// Files are mapped, not read, so that a sparse one can stand for gigabytes. Both ends are poisoned.
Memory map_file(const char* path) {
  if (std::string_view(path) == "-") return {};
  constexpr size_t kGuard = 1 << 16;
  const int file = open(path, O_RDWR);
  require(file >= 0, "cannot open a tensor's file");
  const size_t bytes = lseek(file, 0, SEEK_END);
  void* region = mmap(nullptr, bytes + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  uint8_t* data = static_cast<uint8_t*>(region) + kGuard;
  require(!bytes || mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == data, "mmap failed");
  ASAN_POISON_MEMORY_REGION(region, kGuard);
  ASAN_POISON_MEMORY_REGION(data + bytes, kGuard);
  return {data, bytes};
}

template <typename Arguments>
Arguments arguments_in(Memory memory) {
  require(memory.size() == sizeof(Arguments), "the arguments have the wrong size");
  return *reinterpret_cast<Arguments*>(memory.data());
}

// As CANN's generated entry does, keeps the workspace's start for the system and returns the rest.
uint8_t* split_workspace(Memory workspace) {
  require(workspace.size() >= emulator::kSystemWorkspaceBytes, "the workspace is smaller than the system's part");
  launch.is_mixed = true;
  launch.system_workspace = workspace.data();
  ASAN_POISON_MEMORY_REGION(workspace.data(), emulator::kSystemWorkspaceBytes);
  const Memory user = workspace.subspan(emulator::kSystemWorkspaceBytes);
  std::memset(user.data(), 0xFF, user.size());
  return user.data();
}

template <typename Kernel>
void run_blocks(int64_t blocks, Kernel kernel) {
  const auto run_core = [&](int64_t index, bool is_cube) {
    emulator::core = std::make_unique<emulator::Core>(index, is_cube);
    kernel();
    emulator::core->finish();
  };
  const int64_t vector_cores = launch.is_mixed ? 2 * blocks : blocks;
  require(vector_cores >= 1 && vector_cores <= 2 * launch.cube_cores, "the launch has more blocks than the chip");
  for (int64_t block = 0; launch.is_mixed && block < blocks; ++block) run_core(block, true);
  for (int64_t index = 0; index < vector_cores; ++index) run_core(index, false);
  emulator::require_no_shared_writes();
}

}  // namespace

int main(int count, char** words) {
  const std::string_view name = words[1];
  launch.cube_cores = std::atoi(words[2]);
  const int64_t blocks = std::atoi(words[3]);
  const Memory arguments = map_file(words[4]);
  std::vector<Memory> memory;
  for (int i = 5; i < count; ++i) memory.push_back(map_file(words[i]));
  const auto t = [&](int i) { return memory.at(i).data(); };

  if (name == "elementwise") {
    run_blocks(blocks, [&] { fusedops_elementwise(t(0), t(1), t(2), arguments_in<ElementwiseArguments>(arguments)); });
  } else if (name.starts_with("matmul_")) {
    const auto kernel = name == "matmul_float16"    ? fusedops_matmul_float16
                        : name == "matmul_bfloat16" ? fusedops_matmul_bfloat16
                                                    : fusedops_matmul_float32;
    uint8_t* workspace = split_workspace(memory.at(7));
    run_blocks(blocks, [&] {
      kernel(t(0), t(1), t(2), t(3), t(4), t(5), t(6), workspace, arguments_in<MatmulArguments>(arguments));
    });
  } else if (name.starts_with("cube:")) {
    uint8_t* workspace = split_workspace(memory.at(1));
    run_blocks(blocks,
               [&] { faulty::cube_kernel(name.substr(5), t(0), workspace, arguments_in<TCubeTiling>(arguments)); });
  } else {
    run_blocks(blocks, [&] { faulty::vector_kernel(name, t(0)); });
  }
  std::printf(R"({"unified_buffer_bytes": %ld, "queue_buffers": %ld, "products": %ld, "products_with_bias": %ld, )",
              launch.unified_buffer_bytes, launch.fewest_queue_buffers, launch.products, launch.products_with_bias);
  std::printf(R"("vector_passes": %ld, "l1_copies": %ld, "cube_bytes": %ld})", launch.vector_passes, launch.l1_copies,
              launch.cube_bytes);
}
