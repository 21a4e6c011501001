// The emulated machine: one core at a time, with the order of its pipelines tracked so that a missing wait is an error.
//
// Operations take effect at once. Each pipeline numbers its operations and knows how far every pipeline had finished
// when it last waited; touching memory that an operation beyond that point touched is a hazard.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_ALL };

namespace emulator {

constexpr int64_t kBlockBytes = 32;
constexpr int64_t kUnifiedBufferBytes = 184 * 1024;  // Select uses the 8 KiB above
constexpr int64_t kSystemWorkspaceBytes = 16 << 20;

[[noreturn]] void reject(const char* rule);

inline void require(bool condition, const char* rule) {
  if (!condition) reject(rule);
}

using Clock = std::array<int64_t, PIPE_ALL>;

// A piece of the unified buffer. It is a heap allocation of its own, so AddressSanitizer guards its ends too.
struct Buffer {
  enum State { kScratch, kFree, kAllocated, kQueued, kDequeued };
  struct History {
    Clock written{}, read{};
  };

  State state;
  std::vector<uint8_t> bytes;
  std::vector<History> blocks;
  Clock signal{};  // from the last EnQue or FreeTensor
};

struct Span {
  Buffer* buffer;
  int64_t offset, bytes;
};

class Core {
 public:
  Core(int64_t index, bool is_cube) : index(index), is_cube(is_cube) {}

  Buffer* allocate(int64_t bytes, Buffer::State state);

  // One operation: begin() it, then name what it reads and writes.
  void begin(pipe_t pipe);
  uint8_t* read(Span span);
  uint8_t* write(Span span);
  void read_global(const void* data, int64_t bytes);
  void write_global(const void* data, int64_t bytes);

  Clock signal(pipe_t from) const;
  void wait(pipe_t pipe, const Clock& signal);
  void barrier(pipe_t pipe);
  void finish() const;

  const int64_t index;
  const bool is_cube;
  bool has_matmul = false;
  int64_t bytes_allocated = 0;

 private:
  struct GlobalRead {
    const uint8_t *begin, *end;
    int64_t operation;
  };

  uint8_t* access(Span span, bool writes);
  bool has_finished(const Clock& operations) const;

  std::deque<Buffer> buffers_;
  std::vector<GlobalRead> global_reads_;
  pipe_t pipe_ = PIPE_S;
  Clock issued_{};
  std::array<Clock, PIPE_ALL> finished_{};
};

struct Launch {
  bool is_mixed = false;  // whether a block is a cube and two vector cores, or one vector core
  int64_t cube_cores = 0;
  uint8_t* system_workspace = nullptr;
  int64_t unified_buffer_bytes = 0, fewest_queue_buffers = INT64_MAX, products = 0, products_with_bias = 0;
  int64_t vector_passes = 0, l1_copies = 0, cube_bytes = 0;  // the last both read and written in global memory
};

extern Launch launch;
extern std::unique_ptr<Core> core;

void require_no_shared_writes();

// sums[rows, columns] += a[rows, depth] @ b[depth, columns]. The cube's order of summation is not documented; we take
// it to round to float32 after the `step` products that it handles in a cycle.
void multiply_tile(float* sums, const float* a, const float* b, int64_t rows, int64_t columns, int64_t depth,
                   int64_t step);

}  // namespace emulator
