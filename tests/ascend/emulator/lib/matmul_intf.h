// The emulation of AscendC's Matmul with the MDL template, for row-major operands, result and bias in global memory.
#pragma once

#include <algorithm>
#include <utility>

#include "kernel_operator.h"

enum class CubeFormat { ND };

struct MatmulConfig {
  bool intrinsicsCheck;
};

constexpr MatmulConfig GetMDLConfig(bool intrinsicsLimit = false, bool /*batchLoop*/ = false,
                                    uint32_t /*doMTE2Preload*/ = 0, bool /*isVecND2NZ*/ = false,
                                    bool /*isPerTensor*/ = false, bool /*hasAntiQuantOffset*/ = false,
                                    bool /*enUnitFlag*/ = false) {
  return {intrinsicsLimit};
}
constexpr MatmulConfig CFG_MDL = GetMDLConfig();

struct TCubeTiling {
  int32_t usedCoreNum, M, N, Ka, Kb, singleCoreM, singleCoreN, singleCoreK, baseM, baseN, baseK;
  int32_t depthA1, depthB1, stepM, stepN, isBias, transLength, iterateOrder, sharing_and_batching[8];
  int32_t stepKa, stepKb, depthAL1CacheUB, depthBL1CacheUB, dbL0A, dbL0B, dbL0C, layouts[17];
};

// The cube core serves its vector cores inside this macro and returns from it.
#define REGIST_MATMUL_OBJ(pipe, workspace, object, tiling) \
  (object).emulated_register(pipe, workspace, tiling);     \
  if (emulator::core->is_cube) return

namespace emulator {

// Written apart from the Python validator, so that each checks the other.
inline void require_valid_tiling(const TCubeTiling& t, int64_t element) {
  const auto one_or_two = [](int64_t value, int64_t unit) { return unit > 0 && (value == unit || value == 2 * unit); };
  require(std::min({t.M, t.N, t.Ka, t.Kb, t.singleCoreM, t.singleCoreN, t.singleCoreK}) > 0, "tiling: an empty shape");
  const int64_t blocks = int64_t{(t.M - 1) / t.singleCoreM + 1} * ((t.N - 1) / t.singleCoreN + 1);
  require(t.usedCoreNum == blocks && blocks <= 2 * launch.cube_cores, "tiling: usedCoreNum");
  for (int32_t side : {t.baseM, t.baseN, t.baseK}) require(side > 0 && side % 16 == 0, "tiling: base tile alignment");
  for (int32_t db : {t.dbL0A, t.dbL0B, t.dbL0C}) require(one_or_two(db, 1), "tiling: double buffering");
  require(one_or_two(t.depthA1, t.stepM * t.stepKa) && one_or_two(t.depthB1, t.stepN * t.stepKb), "tiling: L1 depth");
  const int64_t a_tile = element * t.baseM * t.baseK, b_tile = element * t.baseN * t.baseK;
  const int64_t bias = t.isBias ? 4 * t.baseN : 0;
  require(a_tile * t.dbL0A <= 65536, "tiling: L0A overflows");
  require(b_tile * t.dbL0B <= 65536, "tiling: L0B overflows");
  require(int64_t{4} * t.baseM * t.baseN * t.dbL0C <= 131072, "tiling: L0C overflows");
  require(bias <= 1024, "tiling: the bias table overflows");
  require(a_tile * t.depthA1 + b_tile * t.depthB1 + bias <= 524032, "tiling: L1 overflows");
}

// MDL's rules hold for the K of each call, which SetTail may shorten.
inline void require_valid_steps(const TCubeTiling& t, int64_t k) {
  const int64_t a_loops = (k - 1) / (t.baseK * t.stepKa) + 1, b_loops = (k - 1) / (t.baseK * t.stepKb) + 1;
  require((a_loops == 1 || t.stepM == 1) && (b_loops == 1 || t.stepN == 1), "tiling: a strip needs all of K in L1");
  require(a_loops % b_loops == 0 || b_loops % a_loops == 0, "tiling: one loop over K must divide the other");
}

struct Rectangle {
  int64_t top, left, rows, columns;

  bool operator==(const Rectangle&) const = default;

  // The part that holds the element (row, column), of a division into parts of that size.
  Rectangle part_at(int64_t row, int64_t column, int64_t part_rows, int64_t part_columns) const {
    row -= row % part_rows, column -= column % part_columns;
    return {row, column, std::min(part_rows, rows - row), std::min(part_columns, columns - column)};
  }
};

template <typename T>
struct Operand {
  const T* data = nullptr;
  bool transposed = false;
  Rectangle in_l1{};

  // Brings one step to L1 in a single copy, unless it is there.
  void stage(const Rectangle& step, int64_t pitch, bool long_rows) {
    if (step == std::exchange(in_l1, step)) return;
    const int64_t stored_rows = transposed ? step.columns : step.rows;
    require(pitch <= 65535 || long_rows, "Matmul needs intrinsicsCheck for rows of over 65,535 elements");
    // The library's loop over long rows works out their offsets in int32.
    require(pitch < 65535 || pitch * (stored_rows - 1) <= INT32_MAX, "a step's rows are too far apart");
    ++launch.l1_copies;
    launch.cube_bytes += step.rows * step.columns * sizeof(T);
  }

  // Copies one base tile, row-major, to `to`.
  void load(float* to, const Rectangle& tile, int64_t pitch) const {
    const int64_t down = transposed ? 1 : pitch, across = transposed ? pitch : 1;
    for (int64_t row = tile.top; row < tile.top + tile.rows; ++row) {
      for (int64_t column = tile.left; column < tile.left + tile.columns; ++column)
        *to++ = widen(data[row * down + column * across]);
    }
  }
};

struct Product {
  int64_t m, n, k, a_pitch, b_pitch, c_pitch;
  bool long_rows, adds_to_c;
  const float* bias;
  float* c;
};

// The base tiles of the result in Matmul's order: step by step along iterateOrder's axis, and tile by tile in a step.
inline std::vector<Rectangle> tiles_in_order(const TCubeTiling& t, const Rectangle& result) {
  std::vector<Rectangle> tiles;
  for (int64_t top = 0; top < result.rows; top += t.baseM) {
    for (int64_t left = 0; left < result.columns; left += t.baseN) {
      tiles.push_back(result.part_at(top, left, t.baseM, t.baseN));
    }
  }
  std::ranges::stable_sort(tiles, {}, [&](const Rectangle& tile) {
    const int64_t down = tile.top / (t.stepM * t.baseM), across = tile.left / (t.stepN * t.baseN);
    return t.iterateOrder == 0 ? std::pair(across, down) : std::pair(down, across);
  });
  return tiles;
}

template <typename T>
void multiply(const TCubeTiling& t, const Product& p, Operand<T> a, Operand<T> b) {
  require_valid_steps(t, p.k);
  require(p.a_pitch >= (a.transposed ? p.m : p.k) && p.b_pitch >= (b.transposed ? p.k : p.n) && p.c_pitch >= p.n,
          "the original shape is smaller than the single-core shape");
  ++launch.products;
  launch.products_with_bias += p.bias != nullptr;
  launch.cube_bytes += p.m * p.n * sizeof(float);
  core->begin(PIPE_S);
  const Rectangle all_of_a{0, 0, p.m, p.k}, all_of_b{0, 0, p.k, p.n};
  std::vector<float> l0a(t.baseM * t.baseK), l0b(t.baseK * t.baseN), l0c(t.baseM * t.baseN);
  for (const auto [top, left, rows, columns] : tiles_in_order(t, {0, 0, p.m, p.n})) {
    for (int64_t i = 0; i < rows * columns; ++i) l0c[i] = p.bias ? p.bias[left + i % columns] : 0.0f;
    for (int64_t k = 0; k < p.k; k += t.baseK) {
      a.stage(all_of_a.part_at(top, k, t.stepM * t.baseM, t.stepKa * t.baseK), p.a_pitch, p.long_rows);
      b.stage(all_of_b.part_at(k, left, t.stepKb * t.baseK, t.stepN * t.baseN), p.b_pitch, p.long_rows);
      const int64_t depth = std::min<int64_t>(t.baseK, p.k - k);
      a.load(l0a.data(), {top, k, rows, depth}, p.a_pitch);
      b.load(l0b.data(), {k, left, depth, columns}, p.b_pitch);
      multiply_tile(l0c.data(), l0a.data(), l0b.data(), rows, columns, depth, sizeof(T) == 4 ? 4 : 16);
    }
    for (int64_t row = 0; row < rows; ++row) {
      float* to = p.c + (top + row) * p.c_pitch + left;
      core->write_global(to, columns * sizeof(float));
      const float* from = &l0c[row * columns];
      for (int64_t i = 0; i < columns; ++i) to[i] = p.adds_to_c ? to[i] + from[i] : from[i];
    }
  }
}

}  // namespace emulator

namespace AscendC {

template <TPosition kPosition, CubeFormat kFormat, typename Element, bool kTransposed = false>
struct MatmulType {
  static_assert(kPosition == TPosition::GM);
  using T = Element;
  static constexpr bool isTrans = kTransposed;
};

template <typename A, typename B, typename C, typename Bias, const MatmulConfig& kConfig>
class Matmul {
  using T = typename A::T;
  static_assert(std::is_same_v<T, typename B::T>);
  static_assert(std::is_same_v<typename C::T, float> && std::is_same_v<typename Bias::T, float>);

 public:
  void emulated_register(TPipe*, uint8_t* workspace, const TCubeTiling* tiling) {
    emulator::require(workspace && workspace == GetSysWorkSpacePtr(), "Matmul needs the system workspace");
    emulator::require_valid_tiling(*tiling, sizeof(T));
    emulator::core->has_matmul = true;
    tiling_ = *tiling;
    SetOrgShape(tiling_.M, tiling_.N, tiling_.Ka, tiling_.Kb);
    SetTail(tiling_.singleCoreM, tiling_.singleCoreN, tiling_.singleCoreK);
  }

  void SetOrgShape(int m, int n, int ka, int kb, int kc = 0) {
    emulator::require(!a_.data && !b_.data && !product_.bias, "SetOrgShape must come before the tensors");
    emulator::require(std::min({m, n, ka, kb}) > 0, "SetOrgShape takes positive sizes");
    product_.a_pitch = A::isTrans ? m : ka;
    product_.b_pitch = B::isTrans ? kb : n;
    product_.c_pitch = kc ? kc : n;
  }

  void SetTail(int m, int n, int k) {
    emulator::require(
        std::min({m, n, k}) > 0 && m <= tiling_.singleCoreM && n <= tiling_.singleCoreN && k <= tiling_.singleCoreK,
        "SetTail exceeds the single-core shape");
    product_.m = m, product_.n = n, product_.k = k;
  }

  void SetTensorA(const GlobalTensor<T>& a, bool transposed = false) { a_ = operand<A>(a, transposed); }
  void SetTensorB(const GlobalTensor<T>& b, bool transposed = false) { b_ = operand<B>(b, transposed); }

  void SetBias(const GlobalTensor<float>& bias) {
    emulator::require(tiling_.isBias == 1, "SetBias needs isBias");
    product_.bias = bias.emulated_data;
    bias_is_stated_ = true;
  }

  void DisableBias() {
    product_.bias = nullptr;
    bias_is_stated_ = true;
  }

  void IterateAll(const GlobalTensor<float>& c, uint8_t enAtomic = 0) {
    emulator::require(enAtomic <= 1, "only the atomic add is emulated");
    emulator::require(a_.data && b_.data, "IterateAll needs both tensors set anew");
    emulator::require(!tiling_.isBias || bias_is_stated_, "isBias needs SetBias or DisableBias");
    emulator::require(!running_, "End must follow each IterateAll");
    product_.c = c.emulated_data;
    product_.adds_to_c = enAtomic;
    product_.long_rows = kConfig.intrinsicsCheck;
    emulator::multiply(tiling_, product_, a_, b_);
    a_ = b_ = {};
    bias_is_stated_ = false;
    running_ = true;
  }

  void End() { running_ = false; }

  ~Matmul() { emulator::require(!running_, "End must follow each IterateAll"); }

 private:
  template <typename Type>
  static emulator::Operand<T> operand(const GlobalTensor<T>& tensor, bool transposed) {
    emulator::require(transposed == Type::isTrans, "a transpose differs from its MatmulType");
    return {tensor.emulated_data, transposed};
  }

  TCubeTiling tiling_{};
  emulator::Product product_{};
  emulator::Operand<T> a_, b_;
  bool running_ = false, bias_is_stated_ = false;
};

}  // namespace AscendC
