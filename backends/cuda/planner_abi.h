// The planner's C interface, for tests, `python -m ops info` and the tuner. It needs no GPU.
//
// A signature is a problem as the planner sees it, in text:
//   "<input> <output> <batch> <m> <n> <k> <a> <b> <out> <kind>"
// as in "bfloat16 float32 1 1024 640 256 row col row plain".
// input: float16, bfloat16, float32 or tf32. output: float16, bfloat16 or float32.
// kind: one of kKindNames in planner/signature.cpp. For grouped kinds, batch is the number of groups.
// a, b, out: "row" (dense rows) or "col" (dense columns) when each starts on 16 bytes, "row-unaligned" or
// "col-unaligned" when not, and "strided" when neither axis is dense.
// " shared-a" or " shared-b" follows where one matrix serves a whole batch.
//
// A plan is text too: a kernel's name and its options, as in
// "hopper_128x256_coop swap=0 multicast=2 split=1 slices=1 stream=0 swizzle=8", and " stack=1" follows where that is
// set. The library plan is "library".
// Returned strings stay valid until the thread's next call.
#pragma once

#include "../common/abi.h"

// The name of every kernel instance, one a line.
FUSEDOPS_EXPORT const char* fusedops_kernel_names();

// Whether kernels written for cards of that compute capability (90) were left out of this build.
FUSEDOPS_EXPORT int32_t fusedops_lacks_kernels_for(int32_t capability);

// Every plan that can run the problem on a card of that compute capability (90) and multiprocessor count, cheapest
// first, one a line: "<plan>\t<modelled microseconds>\t<scratch bytes>". Null if the signature is malformed.
FUSEDOPS_EXPORT const char* fusedops_candidate_plans(const char* signature, int32_t capability,
                                                     int32_t multiprocessors);

// "<signature>\t<plan>" of this thread's latest product; empty before the first.
FUSEDOPS_EXPORT const char* fusedops_last_plan();

// Restricts the whole process to plans whose text starts with `prefix`: "portable", "library", a kernel's name or
// a whole plan. "kernels" stands for every plan but the library's. A product that no such plan can run fails with a
// status. An empty prefix lifts the restriction.
FUSEDOPS_EXPORT void fusedops_force_plan(const char* prefix);

// Makes `plan` the choice on `device` for the signature, and for those that differ only in an m that rounds up to the
// same power of two, wherever it is one of their candidates. Fails if the signature or the plan is malformed.
FUSEDOPS_EXPORT fusedops::Status fusedops_pin_plan(int32_t device, const char* signature, const char* plan);

FUSEDOPS_EXPORT void fusedops_clear_pinned_plans();
