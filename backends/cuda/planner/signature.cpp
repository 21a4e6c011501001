#include "signature.h"

#include <algorithm>
#include <array>
#include <cstdio>

namespace fusedops {
namespace {

// In the order of their enums.
constexpr std::array kDTypeNames = {"float16", "bfloat16", "float32"};
constexpr std::array kLayoutNames = {"row", "col", "row-unaligned", "col-unaligned", "strided"};
constexpr std::array kKindNames = {"plain",         "gated", "grouped", "grouped-gated",
                                   "grouped-outer", "int4",  "int8",    "fp8"};

// Words that stand at the end of a text only where they hold.
constexpr const char *kSharedA = " shared-a", *kSharedB = " shared-b", *kStack = " stack=1";

bool has_word(const std::string& text, const char* word) { return text.find(word) != std::string::npos; }

// An unknown word gives the first value, which the caller's round trip to text then exposes.
template <typename Enum, typename Names>
Enum from_name(const Names& names, const std::string& word) {
  return static_cast<Enum>((std::find(names.begin(), names.end(), word) - names.begin()) % names.size());
}

template <typename... Values>
std::string format(const char* pattern, Values... values) {
  char text[256];
  std::snprintf(text, sizeof text, pattern, values...);
  return text;
}

Kind kind_of(const Job& job) {
  if (job.groups_along_k) return Kind::kGroupedOuter;
  if (job.offsets) return job.b.up ? Kind::kGroupedGated : Kind::kGrouped;
  return job.b.up ? Kind::kGated : Kind::kPlain;
}

}  // namespace

Signature signature_of(const Job& job) {
  return {job.a.dtype,
          job.epilogue.out.dtype,
          job.tf32,
          job.offsets ? job.groups : job.batch,
          job.a.extent,
          job.b.extent,
          job.groups_along_k ? (job.k + job.groups - 1) / job.groups : job.k,
          job.a.layout,
          transposed(job.b.layout),
          job.out_layout,
          kind_of(job),
          !job.offsets && job.a.count < job.batch,
          !job.offsets && job.b.count < job.batch,
          EpilogueTraits::of(job.epilogue),
          job.a.in_words,
          job.b.in_words};
}

std::string to_text(const Signature& s) {
  return format("%s %s %ld %ld %ld %ld %s %s %s %s%s%s", s.tf32 ? "tf32" : kDTypeNames[int(s.input)],
                kDTypeNames[int(s.output)], s.batch, s.m, s.n, s.k, kLayoutNames[int(s.a)], kLayoutNames[int(s.b)],
                kLayoutNames[int(s.out)], kKindNames[int(s.kind)], s.a_is_shared ? kSharedA : "",
                s.b_is_shared ? kSharedB : "");
}

std::string to_text(const Plan& plan) {
  if (plan.kernel == kLibrary) return "library";
  return format("%s swap=%d multicast=%d split=%d slices=%d stream=%d swizzle=%d%s", kKernels[plan.kernel].name,
                plan.swap, plan.multicast, plan.split, plan.slices, plan.stream, plan.swizzle,
                plan.stack ? kStack : "");
}

std::optional<Signature> parse_signature(const std::string& text) {
  char input[16], output[16], a[16], b[16], out[16], kind[16];
  Signature s{};
  if (std::sscanf(text.c_str(), "%15s %15s %18ld %18ld %18ld %18ld %15s %15s %15s %15s", input, output, &s.batch, &s.m,
                  &s.n, &s.k, a, b, out, kind) != 10) {
    return {};
  }
  s.tf32 = std::string(input) == "tf32";
  s.input = s.tf32 ? DType::kFloat32 : from_name<DType>(kDTypeNames, input);
  s.output = from_name<DType>(kDTypeNames, output);
  s.a = from_name<Layout>(kLayoutNames, a);
  s.b = from_name<Layout>(kLayoutNames, b);
  s.out = from_name<Layout>(kLayoutNames, out);
  s.kind = from_name<Kind>(kKindNames, kind);
  s.a_is_shared = has_word(text, kSharedA), s.b_is_shared = has_word(text, kSharedB);
  const bool sizes_possible = std::min({s.batch, s.m, s.n}) > 0 && s.k >= 0;
  if (!sizes_possible || (s.output != s.input && s.output != DType::kFloat32) || to_text(s) != text) return {};
  s.assume_the_usual();
  return s;
}

std::optional<Plan> parse_plan(const std::string& text) {
  if (text == "library") return Plan{kLibrary};
  Plan plan{};
  if (std::sscanf(text.c_str(), "%*s swap=%9d multicast=%9d split=%9d slices=%9d stream=%9d swizzle=%9d", &plan.swap,
                  &plan.multicast, &plan.split, &plan.slices, &plan.stream, &plan.swizzle) != 6) {
    return {};
  }
  plan.stack = has_word(text, kStack);
  for (plan.kernel = 0; plan.kernel < kKernelCount; ++plan.kernel) {
    if (to_text(plan) == text) return plan;
  }
  return {};
}

}  // namespace fusedops
