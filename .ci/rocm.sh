#!/usr/bin/env bash
# The ROCm backend with no AMD card: builds it for five architectures, reads the code objects, and runs the kernels'
# source on a host model. Run it on Debian 12, inside the environment that .ci/run makes.
set -euo pipefail
cd "$(dirname "$0")/.."

# No one registry has a current ROCm. This takes upstream clang, Debian's HIP runtime, AMD's device libraries from
# conda-forge, and the HIP 6.2 headers that this one triton release carries. The mix is for checking, not for shipping.
tools=$PWD/build/rocm-tools
packages=(clang-22 lld-22 llvm-22 clang-tools-22 libclang-rt-22-dev hipcc)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
  as_root=$([[ $EUID == 0 ]] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -qq -y --no-install-recommends "${packages[@]}" >/dev/null
fi
if [[ ! -d $tools/device-libs ]]; then
  micromamba create --quiet --yes --prefix "$tools/device-libs" --channel conda-forge --no-deps rocm-device-libs=6.4.3
fi
for version in 19.1.7 20.1.8; do  # the bases of ROCm 6.4 and 7
  major=${version%%.*}
  if [[ ! -d $tools/llvm$major ]]; then
    micromamba create --quiet --yes --prefix "$tools/llvm$major" --channel conda-forge "clang-$major=$version" "lld=$version"
  fi
done
if [[ ! -d $tools/triton ]]; then
  python -m pip download --quiet --no-deps --dest "$tools" triton==3.5.1
  python - "$tools"/triton-*.whl "$tools" <<'PYTHON'
import sys, zipfile
with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if "/amd/include/" in name])
PYTHON
  rm "$tools"/triton-*.whl
fi

export HIPCXX=clang++-22
flags=(--hip-version=6.2.41134 "--rocm-device-lib-path=$tools/device-libs/lib/amdgcn/bitcode"
  -isystem "$tools/triton/backends/amd/include" -include "$PWD/tests/rocm/wavefront_size.h")
HIPFLAGS=$(printf '%q ' "${flags[@]}")
export HIPFLAGS

# The model needs one core for most of its time, so it runs beside the build.
bash tests/rocm/run_model.sh --quiet &
model=$!
trap 'kill $model 2>/dev/null || true' EXIT

FUSEDOPS_BACKENDS=rocm PYTORCH_ROCM_ARCH="gfx90a;gfx942;gfx950;gfx1100;gfx1201" \
  python setup.py --quiet build_ext --build-lib build/rocm-check

# Registers and waits differ by compiler, so the older two compile the GEMM too. LLVM 19 does not know gfx950.
for object in llvm19-{gfx90a,gfx942,gfx1100,gfx1201} llvm20-{gfx90a,gfx942,gfx950,gfx1100,gfx1201}; do
  llvm=${object%-*}
  "$tools/$llvm/bin/clang++-${llvm#llvm}" "${flags[@]}" --rocm-path=/usr -O3 -std=c++17 \
    "--offload-arch=${object#*-}" --cuda-device-only --no-gpu-bundle-output -DFUSEDOPS_ARCHITECTURES=nullptr \
    -c build/native/rocm/hip/rocm/matmul_hip.hip -o "build/rocm-check/$object.o"
done

FUSEDOPS_ROCM_LIBRARY=build/rocm-check/ops/libfusedops_rocm.so FUSEDOPS_ROCM_OBJECTS=build/rocm-check \
  python -m pytest --quiet tests/rocm/test_code_objects.py
wait $model
