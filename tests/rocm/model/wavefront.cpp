#include "wavefront.h"

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

dim3 threadIdx, blockIdx, gridDim;

// Shared with wavefront_model.py.
struct Settings {
  int wave_size, compute_units, capability, dropped_barrier, refuses_launches;
  int launches, first_block_threads;  // counted up and noted here, for the tests to read
};
__attribute__((visibility("default"))) Settings settings;

// Saves the callee-saved registers and stack pointer in `*from`, and resumes `to`. swapcontext would make two system
// calls for each lane of each matrix instruction.
extern "C" void model_switch(void** from, void* to);
asm(R"(
  .text
  .globl model_switch
  .hidden model_switch
model_switch:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
)");

namespace model {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackWords = 16 << 10;

enum class State { kReady, kAtExchange, kAtBarrier, kFinished };

struct Fiber {
  void* stack_pointer;
  State state;
};

alignas(16) void* stacks[kMaxThreads][kStackWords + 24];  // the odd pitch spreads the stacks over the cache
Fiber fibers[kMaxThreads];
void* scheduler;

// As with HIP, a launch does not say what type its struct has. x86-64 passes any of over 16 bytes as a copy on the
// stack, so a kernel can be given this one instead, whose end holds whatever followed the real one.
struct AnyArguments {
  uint64_t words[256];
};
void (*current_kernel)(AnyArguments);
AnyArguments current_arguments;

// Lanes that have resumed fill one buffer while the others still read the last.
Exchange exchanges[2];
int filling;

[[noreturn]] void fail(const char* message) {
  fprintf(stderr, "wavefront model: %s\n", message);
  abort();
}

void suspend(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  model_switch(&fiber.stack_pointer, scheduler);
}

void run_thread() {
  current_kernel(current_arguments);
  suspend(State::kFinished);
}

// Runs a wave up to its next barrier. False once it has finished.
bool run_wave(unsigned first) {
  while (true) {
    int at_exchange = 0, at_barrier = 0;
    for (unsigned thread = first; thread < first + settings.wave_size; ++thread) {
      if (fibers[thread].state == State::kFinished) continue;
      threadIdx.x = thread;
      model_switch(&scheduler, fibers[thread].stack_pointer);
      at_exchange += fibers[thread].state == State::kAtExchange;
      at_barrier += fibers[thread].state == State::kAtBarrier;
    }
    if (at_exchange == 0) return at_barrier > 0;
    if (at_exchange != settings.wave_size) fail("only some lanes reached an instruction that needs the whole wave");
    filling ^= 1;
  }
}

void run_block(unsigned threads, bool backwards) {
  for (unsigned thread = 0; thread < threads; ++thread) {
    void** top = stacks[thread] + kStackWords;
    top[-2] = reinterpret_cast<void*>(run_thread);  // where model_switch returns to, above six registers
    fibers[thread] = {top - 8, State::kReady};
  }
  const unsigned waves = threads / settings.wave_size;
  for (bool running = true; running;) {
    running = false;
    for (unsigned wave = 0; wave < waves; ++wave) {
      running |= run_wave((backwards ? waves - 1 - wave : wave) * settings.wave_size);
    }
  }
}

}  // namespace

bool run_grid(dim3 grid, dim3 block, const void* kernel, const void* arguments) {
  if (settings.refuses_launches) return false;
  if (grid.x == 0 || grid.y == 0 || block.x == 0 || block.x > kMaxThreads) return false;
  if (uint64_t{grid.x} * block.x > UINT32_MAX) return false;
  if (block.x % settings.wave_size || block.y * block.z * grid.z != 1) fail("this shape of grid is not modelled");
  if (settings.launches++ == 0) settings.first_block_threads = block.x;
  current_kernel = reinterpret_cast<void (*)(AnyArguments)>(const_cast<void*>(kernel));
  auto* word = static_cast<const volatile uint64_t*>(arguments);  // not memcpy, which the sanitizer watches
  for (uint64_t& copy : current_arguments.words) copy = *word++;
  gridDim = grid;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(block.x, blockIdx.x % 2);
  }
  return true;
}

void barrier(int line) {
  if (line != settings.dropped_barrier) suspend(State::kAtBarrier);
}

const Exchange& exchange(const void* value, size_t bytes) {
  Exchange& buffer = exchanges[filling];
  // A plain loop, as the sanitizer's memcpy is slow.
  char* target = buffer.lanes[threadIdx.x % settings.wave_size];
  for (size_t i = 0; i < bytes; i += 4) __builtin_memcpy_inline(target + i, static_cast<const char*>(value) + i, 4);
  suspend(State::kAtExchange);
  return buffer;
}

int wave_size() { return settings.wave_size; }
int compute_units() { return settings.compute_units; }
int capability() { return settings.capability; }

void multiply_matrices(LaneLayout layout, const float* a, const float* b, int count, float* sums) {
  if ((layout == LaneLayout::kMfma) != (settings.wave_size == 64)) fail("this instruction needs the other wave size");
  float own[32];
  for (int e = 0; e < count; ++e) {
    own[e] = a[e];
    own[count + e] = b[e];
  }
  const Exchange& wave = exchange(own, 2 * count * sizeof(float));
  const auto held_by = [&](int lane) { return reinterpret_cast<const float*>(wave.lanes[lane]); };

  // Lane l holds part of row l % 16 of A and of column l % 16 of B, and element e of group l / 16 is the same k in
  // both. On gfx11 the first group holds all of k, and the second must repeat it.
  const int lane = threadIdx.x % settings.wave_size, column = lane % 16, group = lane / 16;
  const bool repeated = layout == LaneLayout::kWmmaGfx11;
  if (repeated && group == 1 && memcmp(own, held_by(column), sizeof own)) fail("the halves of a wave differ");
  const int groups = repeated ? 1 : settings.wave_size / 16, results = 256 / settings.wave_size;
  for (int r = 0; r < results; ++r) {
    const int row = repeated ? 2 * r + group : results * group + r;
    float sum = sums[r];
    for (int g = 0; g < groups; ++g) {
      const float *left = held_by(16 * g + row), *right = held_by(16 * g + column) + count;
      for (int e = 0; e < count; ++e) sum = __builtin_fmaf(left[e], right[e], sum);
    }
    sums[r] = sum;
  }
}

}  // namespace model
