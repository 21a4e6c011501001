#include "machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace emulator {
namespace {

struct GlobalWrite {
  const uint8_t *begin, *end;
  int64_t core;
};

std::vector<GlobalWrite> global_writes;

}  // namespace

Launch launch;
std::unique_ptr<Core> core;

void reject(const char* rule) {
  std::fprintf(stderr, "rejected: %s\n", rule);
  std::_Exit(1);
}

Buffer* Core::allocate(int64_t bytes, Buffer::State state) {
  require(!launch.is_mixed || has_matmul, "InitBuffer must come after REGIST_MATMUL_OBJ");
  const int64_t blocks = (bytes + kBlockBytes - 1) / kBlockBytes;
  bytes_allocated += blocks * kBlockBytes;
  require(bytes_allocated <= kUnifiedBufferBytes, "the buffers exceed the unified buffer");
  require(buffers_.size() < 64, "a kernel may have 64 buffers");
  launch.unified_buffer_bytes = std::max(launch.unified_buffer_bytes, bytes_allocated);
  // All ones is NaN in every float type, so whatever depends on unwritten memory shows.
  buffers_.push_back({state, std::vector<uint8_t>(blocks * kBlockBytes, 0xFF), std::vector<Buffer::History>(blocks)});
  return &buffers_.back();
}

void Core::begin(pipe_t pipe) {
  require(!is_cube, "a cube core has no vector unit");
  pipe_ = pipe;
  ++issued_[pipe];
  finished_[PIPE_S][PIPE_S] = issued_[PIPE_S];  // the scalar unit works in order
  wait(pipe, finished_[PIPE_S]);                // and issues everything else
}

uint8_t* Core::read(Span span) { return access(span, false); }
uint8_t* Core::write(Span span) { return access(span, true); }

// This and access() are the emulator's own bookkeeping and its inner loop, so they go without the sanitizers.
[[gnu::no_sanitize("address", "undefined")]] bool Core::has_finished(const Clock& operations) const {
  const int64_t *asked = operations.data(), *known = finished_[pipe_].data();
  for (int pipe = 0; pipe < PIPE_ALL; ++pipe) {
    if (asked[pipe] > known[pipe] && !(pipe == pipe_ && asked[pipe] == issued_[pipe])) return false;
  }
  return true;
}

[[gnu::no_sanitize("address", "undefined")]] uint8_t* Core::access(Span span, bool writes) {
  Buffer& buffer = *span.buffer;
  require(buffer.state != Buffer::kFree, "a tensor is used after FreeTensor");
  require(buffer.state != Buffer::kQueued, "a tensor is used between EnQue and DeQue");
  require(span.offset >= 0 && span.offset + span.bytes <= std::ssize(buffer.bytes), "an access overruns its buffer");
  require(pipe_ == PIPE_S || span.offset % kBlockBytes == 0, "a local tensor is not 32-byte aligned");
  for (int64_t block = span.offset / kBlockBytes; block * kBlockBytes < span.offset + span.bytes; ++block) {
    Buffer::History& history = buffer.blocks[block];
    require(has_finished(history.written), "hazard: no wait for an earlier write");
    require(!writes || has_finished(history.read), "hazard: no wait for an earlier read");
    (writes ? history.written : history.read)[pipe_] = issued_[pipe_];
  }
  return buffer.bytes.data() + span.offset;
}

void Core::read_global(const void* data, int64_t bytes) {
  const auto* begin = static_cast<const uint8_t*>(data);
  if (launch.is_mixed) global_reads_.push_back({begin, begin + bytes, issued_[PIPE_MTE2]});
}

void Core::write_global(const void* data, int64_t bytes) {
  const auto *begin = static_cast<const uint8_t*>(data), *end = begin + bytes;
  if (pipe_ == PIPE_S) {  // the cube, at the scalar unit's request
    std::erase_if(global_reads_,
                  [&](const GlobalRead& read) { return read.operation <= finished_[PIPE_S][PIPE_MTE2]; });
    for (const GlobalRead& read : global_reads_) {
      require(read.end <= begin || end <= read.begin, "hazard: the cube overwrites memory that a copy may be reading");
    }
  }
  if (!global_writes.empty() && global_writes.back().core == index && global_writes.back().end == begin) {
    global_writes.back().end = end;
  } else {
    global_writes.push_back({begin, end, index});
  }
}

Clock Core::signal(pipe_t from) const {
  Clock clock = finished_[from];
  clock[from] = issued_[from];
  return clock;
}

void Core::wait(pipe_t pipe, const Clock& signal) {
  for (int from = 0; from < PIPE_ALL; ++from) finished_[pipe][from] = std::max(finished_[pipe][from], signal[from]);
}

void Core::barrier(pipe_t pipe) {
  if (pipe == PIPE_ALL) {
    finished_.fill(issued_);
  } else {
    wait(pipe, signal(pipe));
  }
}

void Core::finish() const {
  require(has_matmul == launch.is_mixed, "a core returns without REGIST_MATMUL_OBJ, so its block would hang");
  for (const Buffer& buffer : buffers_) {
    require(buffer.state == Buffer::kScratch || buffer.state == Buffer::kFree, "a tensor is never freed");
  }
}

void require_no_shared_writes() {
  std::sort(global_writes.begin(), global_writes.end(), [](auto& x, auto& y) { return x.begin < y.begin; });
  GlobalWrite furthest{};
  for (const GlobalWrite& write : global_writes) {
    require(write.begin >= furthest.end || write.core == furthest.core, "two cores write the same global memory");
    if (write.end > furthest.end) furthest = write;
  }
}

// Its operands are the emulator's own packed copies; the reads of global memory that made them were checked.
[[gnu::no_sanitize("address", "undefined"), gnu::optimize("O3")]]
void multiply_tile(float* sums, const float* a, const float* b, int64_t rows, int64_t columns, int64_t depth,
                   int64_t step) {
  std::vector<double> storage(columns);
  double* line = storage.data();
  for (int64_t row = 0; row < rows; ++row, sums += columns) {
    for (int64_t first = 0; first < depth; first += step) {
      for (int64_t column = 0; column < columns; ++column) line[column] = sums[column];
      for (int64_t k = first; k < first + step && k < depth; ++k) {
        const double factor = a[row * depth + k];
        for (int64_t column = 0; column < columns; ++column) line[column] += factor * b[k * columns + column];
      }
      for (int64_t column = 0; column < columns; ++column) sums[column] = static_cast<float>(line[column]);
    }
  }
}

}  // namespace emulator
