#!/usr/bin/env bash
# Builds a release wheel into dist/ for each Python given, with kernels for every supported GPU.
# It needs nvcc 12.8 or later. The kernels are compiled once, and only the binding for each Python.
set -euo pipefail
cd "$(dirname "$0")/.."

: "${ONNXRUNTIME_ROOT:?must hold the headers of ONNX Runtime, for libmmsparse_ort.so}"
export MMSPARSE_CUDA=1 MMSPARSE_CUDA_ARCHS=${MMSPARSE_CUDA_ARCHS:-75,80,90,100,120,80ptx}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for python in "${@:-python3}"; do
    "$python" -m venv --clear "$scratch/env"
    "$scratch/env/bin/pip" install --quiet -r requirements/build.txt auditwheel patchelf
    rm -rf "$scratch/raw" build/lib.*
    "$scratch/env/bin/pip" wheel --no-build-isolation --no-deps --wheel-dir "$scratch/raw" .
    PATH="$scratch/env/bin:$PATH" auditwheel repair --strip --wheel-dir dist "$scratch"/raw/*.whl
done
