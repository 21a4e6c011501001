#!/usr/bin/env bash
# Runs the HIP kernels' source on the host model, under AddressSanitizer. The arguments go to pytest.
# HIPCXX names a clang++ that has the sanitizer's runtime.
set -euo pipefail
cd "$(dirname "$0")/../.."

export FUSEDOPS_MODEL_CXX=${HIPCXX:-clang++} OMP_NUM_THREADS=1
# Python itself is not instrumented, so the runtime has to be in the process first. It does not follow fibers' stacks.
export ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0:malloc_context_size=0
LD_PRELOAD="$("$FUSEDOPS_MODEL_CXX" -print-file-name=libclang_rt.asan-x86_64.so) libstdc++.so.6" \
  exec python -m pytest --capture=sys --maxfail=5 -k model tests/rocm/test_model_*.py tests/api/test_{elementwise,backward_kernel}.py "$@"
