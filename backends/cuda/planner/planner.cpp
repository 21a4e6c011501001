// Chooses among the candidates, and serves planner_abi.h.
#include "planner.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <mutex>

#include "../planner_abi.h"
#include "candidates.h"
#include "cards.h"

namespace fusedops {
namespace {

using Key = std::pair<int, Signature>;  // with the device

constexpr size_t kMaxRemembered = 4096;

// What tests and the tuner have asked for. Pinning starts a new generation, which voids remembered choices. Those made
// under a forced prefix are kept under its hash, since the tuner forces a plan anew for every call.
struct Overrides {
  std::mutex mutex;
  std::string forced;
  std::atomic<size_t> forced_hash = std::hash<std::string>()(forced);
  std::map<Key, Plan> pinned;
  std::atomic<int64_t> generation = 0;

  template <typename Change>
  void apply(Change change) {
    const std::lock_guard lock(mutex);
    change();
    ++generation;
  }
} overrides;

thread_local struct {
  std::map<std::pair<size_t, Key>, Plan> plans;
  int64_t generation = 0;
  std::optional<std::pair<Signature, Plan>> latest;
  std::string text;
} memory;

Key bucket(int device, Signature signature) {
  int64_t m = 1;
  while (m < signature.m) m *= 2;
  signature.m = m;
  signature.a_is_shared = signature.b_is_shared = false;  // the first release's files do not say
  signature.assume_the_usual();
  return {device, signature};
}

std::optional<Plan> search(const Signature& signature, int device, const Card& card) {
  const std::lock_guard lock(overrides.mutex);
  std::string wanted = overrides.forced;
  const auto pin = overrides.pinned.find(bucket(device, signature));
  if (wanted.empty() && pin != overrides.pinned.end()) wanted = to_text(pin->second);
  const bool whole = parse_plan(wanted).has_value();
  const std::vector<Candidate> ranked = candidates(signature, card, whole);
  for (const Candidate& candidate : ranked) {
    const std::string text = to_text(candidate.plan);
    if (whole ? text == wanted : text.rfind(wanted, 0) == 0) return candidate.plan;
    if (wanted == "kernels" && candidate.plan.kernel != kLibrary) return candidate.plan;
  }
  if (ranked.empty() || !overrides.forced.empty()) return {};
  return ranked.front().plan;
}

const char* keep(std::string text) { return (memory.text = std::move(text)).c_str(); }

}  // namespace

Status choose_plan(const Signature& signature, int device, const Card& card, Plan& plan) {
  auto& own = memory;
  const int64_t generation = overrides.generation;
  if (own.generation != generation || own.plans.size() > kMaxRemembered) own.plans.clear();
  own.generation = generation;
  const std::pair<size_t, Key> key{overrides.forced_hash, {device, signature}};
  auto known = own.plans.find(key);
  if (known == own.plans.end()) {
    const std::optional<Plan> found = search(signature, device, card);
    if (!found) return keep("no permitted plan can run the product " + to_text(signature));
    known = own.plans.emplace(key, *found).first;
  }
  own.latest = {signature, plan = known->second};
  return nullptr;
}

}  // namespace fusedops

using namespace fusedops;

const char* fusedops_kernel_names() {
  std::string names;
  for (const KernelSpec& spec : kKernels) {
    if (is_built(architecture_of(spec.family))) names += spec.name + std::string("\n");
  }
  return keep(names);
}

int32_t fusedops_lacks_kernels_for(int32_t capability) {
  return std::any_of(std::begin(kKernels), std::end(kKernels), [&](const KernelSpec& spec) {
    return int(architecture_of(spec.family)) == capability && !is_built(architecture_of(spec.family));
  });
}

const char* fusedops_candidate_plans(const char* text, int32_t capability, int32_t multiprocessors) {
  const std::optional<Signature> signature = parse_signature(text);
  if (!signature || multiprocessors < 1) return nullptr;
  std::string lines;
  for (const Candidate& candidate : candidates(*signature, {capability, multiprocessors}, true)) {
    lines += to_text(candidate.plan) + "\t" + std::to_string(std::llround(candidate.microseconds * 1000)) + "e-3\t" +
             std::to_string(std::llround(candidate.scratch_bytes)) + "\n";
  }
  return keep(lines);
}

const char* fusedops_last_plan() {
  return memory.latest ? keep(to_text(memory.latest->first) + "\t" + to_text(memory.latest->second)) : "";
}

void fusedops_force_plan(const char* prefix) {
  const std::lock_guard lock(overrides.mutex);
  overrides.forced = prefix;
  overrides.forced_hash = std::hash<std::string>()(overrides.forced);
}

Status fusedops_pin_plan(int32_t device, const char* signature_text, const char* plan_text) {
  const std::optional<Signature> signature = parse_signature(signature_text);
  const std::optional<Plan> plan = parse_plan(plan_text);
  if (!signature) return "malformed signature";
  if (!plan) return "malformed plan, or one for a kernel that this build lacks";
  overrides.apply([&] { overrides.pinned[bucket(device, *signature)] = *plan; });
  return nullptr;
}

void fusedops_clear_pinned_plans() {
  overrides.apply([] { overrides.pinned.clear(); });
}
