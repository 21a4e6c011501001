// The emulation of AscendC's Matmul, for row-major operands, result and bias in global memory.
#pragma once

#include "kernel_operator.h"

enum class CubeFormat { ND };

struct MatmulConfig {
  bool intrinsicsCheck;
};

constexpr MatmulConfig GetNormalConfig(bool intrinsicsLimit = false) { return {intrinsicsLimit}; }
constexpr MatmulConfig CFG_NORM = GetNormalConfig();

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

template <typename T>
struct Operand {
  const T* data = nullptr;
  bool transposed = false;

  // Copies one base tile, row-major, to `tile`.
  void load(float* tile, int64_t pitch, bool long_rows, int64_t top, int64_t left, int64_t rows,
            int64_t columns) const {
    require(pitch <= 65535 || long_rows, "Matmul needs intrinsicsCheck for rows of over 65,535 elements");
    // The library's loop over long rows works out their offsets in int32.
    require(pitch < 65535 || pitch * ((transposed ? columns : rows) - 1) <= INT32_MAX,
            "a tile's rows are too far apart");
    const int64_t down = transposed ? 1 : pitch, across = transposed ? pitch : 1;
    for (int64_t row = top; row < top + rows; ++row) {
      for (int64_t column = left; column < left + columns; ++column)
        *tile++ = widen(data[row * down + column * across]);
    }
  }
};

struct Product {
  int64_t m, n, k, a_pitch, b_pitch, c_pitch;
  bool long_rows, adds_to_c;
  const float* bias;
  float* c;
};

template <typename T>
void multiply(const TCubeTiling& t, const Product& p, const Operand<T>& a, const Operand<T>& b) {
  require(p.a_pitch >= (a.transposed ? p.m : p.k) && p.b_pitch >= (b.transposed ? p.k : p.n) && p.c_pitch >= p.n,
          "the original shape is smaller than the single-core shape");
  ++launch.products;
  launch.products_with_bias += p.bias != nullptr;
  core->begin(PIPE_S);
  std::vector<float> l0a(t.baseM * t.baseK), l0b(t.baseK * t.baseN), l0c(t.baseM * t.baseN);
  for (int64_t top = 0; top < p.m; top += t.baseM) {
    for (int64_t left = 0; left < p.n; left += t.baseN) {
      const int64_t rows = std::min<int64_t>(t.baseM, p.m - top), columns = std::min<int64_t>(t.baseN, p.n - left);
      for (int64_t i = 0; i < rows * columns; ++i) l0c[i] = p.bias ? p.bias[left + i % columns] : 0.0f;
      for (int64_t k = 0; k < p.k; k += t.baseK) {
        const int64_t depth = std::min<int64_t>(t.baseK, p.k - k);
        a.load(l0a.data(), p.a_pitch, p.long_rows, top, k, rows, depth);
        b.load(l0b.data(), p.b_pitch, p.long_rows, k, left, depth, columns);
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
}

}  // namespace emulator

namespace AscendC {

template <TPosition kPosition, CubeFormat kFormat, typename Element, bool kTransposed = false>
struct MatmulType {
  static_assert(kPosition == TPosition::GM);
  using T = Element;
  static constexpr bool isTrans = kTransposed;
};

template <typename A, typename B, typename C, typename Bias, const MatmulConfig& kConfig = CFG_NORM>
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
