// A product as the planner sees it. Problems with equal signatures get the same plan.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "../job.h"
#include "../kernel_table.h"

namespace fusedops {

enum class Kind : int32_t { kPlain, kGated, kGrouped, kGroupedGated, kGroupedOuter, kInt4, kInt8, kFp8 };

// What of an epilogue bears on its time.
struct EpilogueTraits {
  Activation activation = Activation::kPRelu;
  bool has_vectors = true, adds_c = false, saves_preactivation = false;
  bool follows_library = true;  // whether the library's product would need a pass of ours after it

  static EpilogueTraits of(const Epilogue& epilogue) {
    return {epilogue.activation, fusedops::has_vectors(epilogue), epilogue.c.data != nullptr,
            epilogue.preactivation != nullptr};
  }
};

struct Signature {
  DType input, output;
  bool tf32;
  int64_t batch;  // or groups
  int64_t m, n, k;
  Layout a, b, out;  // of a[m, k], b[k, n] and out[m, n]
  Kind kind;
  bool a_is_shared = false, b_is_shared = false;  // one matrix serves the whole batch
  // The rest is not part of the text.
  EpilogueTraits epilogue;
  bool a_in_words = false, b_in_words = false;  // as Operand::in_words

  // What the text implies, for dense operands.
  void assume_the_usual() {
    epilogue = {gated() ? Activation::kSilu : Activation::kPRelu, !gated() && kind != Kind::kGroupedOuter};
    a_in_words = a != Layout::kStrided && (input_bytes() == 4 || (is_col_dense(a) ? m : k) % 2 == 0);
    b_in_words = b != Layout::kStrided && (input_bytes() == 4 || (is_col_dense(b) ? k : n) % 2 == 0);
  }

  bool gated() const { return kind == Kind::kGated || kind == Kind::kGroupedGated; }
  bool grouped() const { return kind == Kind::kGrouped || kind == Kind::kGroupedGated || (quantized() && batch > 1); }
  bool has_offsets() const { return grouped() || kind == Kind::kGroupedOuter; }
  bool quantized() const { return kind >= Kind::kInt4; }
  int64_t count_of_a() const { return a_is_shared ? 1 : batch; }
  int64_t count_of_b() const { return b_is_shared ? 1 : batch; }
  int input_bytes() const { return input == DType::kFloat32 ? 4 : 2; }
  int output_bytes() const { return output == DType::kFloat32 ? 4 : 2; }

  auto fields() const {
    return std::tie(m, n, k, batch, input, output, tf32, a, b, out, kind, epilogue.activation, epilogue.has_vectors,
                    epilogue.adds_c, epilogue.saves_preactivation, epilogue.follows_library, a_in_words, b_in_words,
                    a_is_shared, b_is_shared);
  }
  bool operator<(const Signature& other) const { return fields() < other.fields(); }
};

// Of a job that is not swapped.
Signature signature_of(const Job& job);

// The text forms of planner_abi.h.
std::string to_text(const Signature& signature);
std::string to_text(const Plan& plan);
std::optional<Signature> parse_signature(const std::string& text);
std::optional<Plan> parse_plan(const std::string& text);

}  // namespace fusedops
