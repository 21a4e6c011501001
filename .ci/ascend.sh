#!/usr/bin/env bash
# Builds the Ascend binding against the real torch-npu wheel. The other Ascend tests are part of the ordinary suite.
# Run it in the environment that .ci/run makes.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(python -c "import importlib.metadata as m; print(m.version('torch').partition('+')[0])")
folder=build/torch-npu-$version
if [ ! -d "$folder/unpacked" ]; then
  # Unpacked, never installed: without CANN, an installed torch-npu breaks `import torch`.
  python -m pip download --quiet --no-deps --only-binary=:all: "torch-npu==$version" --dest "$folder"
  python -m zipfile --extract "$folder"/*.whl "$folder/partial"
  mv "$folder/partial" "$folder/unpacked"
fi
if ! command -v cmake >/dev/null; then python -m pip install --quiet cmake; fi

FUSEDOPS_UNPACKED_TORCH_NPU=$folder/unpacked python -m pytest tests/ascend/test_ascend_build.py
