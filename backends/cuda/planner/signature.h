// A product as the planner sees it. Problems with equal signatures get the same plan.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "../job.h"
#include "../kernel_table.h"

namespace fusedops {

enum class Kind : int32_t { kPlain, kGated, kGrouped, kGroupedGated, kInt4, kInt8, kFp8 };

struct Signature {
  DType input, output;
  bool tf32;
  int64_t batch;  // or groups
  int64_t m, n, k;
  Layout a, b, out;  // of a[m, k], b[k, n] and out[m, n]
  Kind kind;
  bool heavy_epilogue = false;  // a transcendental activation, `c` or a second output; not part of the text

  bool gated() const { return kind == Kind::kGated || kind == Kind::kGroupedGated; }
  bool grouped() const { return kind == Kind::kGrouped || kind == Kind::kGroupedGated; }
  bool quantized() const { return kind >= Kind::kInt4; }
  int input_bytes() const { return input == DType::kFloat32 ? 4 : 2; }
  int output_bytes() const { return output == DType::kFloat32 ? 4 : 2; }

  auto fields() const { return std::tie(m, n, k, batch, input, output, tf32, a, b, out, kind, heavy_epilogue); }
  bool operator<(const Signature& other) const { return fields() < other.fields(); }
};

// The text forms of planner_abi.h.
std::string to_text(const Signature& signature);
std::string to_text(const Plan& plan);
std::optional<Signature> parse_signature(const std::string& text);
std::optional<Plan> parse_plan(const std::string& text);

}  // namespace fusedops
