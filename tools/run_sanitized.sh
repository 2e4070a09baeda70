#!/usr/bin/env bash
# Runs the fuzzers and the op tests with the CPU kernels under ASan and UBSan. Arguments, if there
# are any, go to pytest in their place. The build is made in a copy, build/sanitized, with GCC.
# Set ONNXRUNTIME_ROOT to include the ops for ONNX Runtime.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -z ${PYTHON:-} ]]; then
    [[ -x .venv/bin/python ]] || bash tools/setup_env.sh
    PYTHON=$PWD/.venv/bin/python
fi

# tar keeps the files' times, so ninja compiles only what has changed.
mkdir -p build/sanitized
rm -rf build/sanitized/{configs,mmsparse,requirements,tests}
tar -c --format=posix --exclude='*.so' --exclude=__pycache__ configs mmsparse requirements tests \
    CMakeLists.txt cmake README.md pyproject.toml setup.py | tar -x -C build/sanitized
cd build/sanitized
MMSPARSE_CUDA=0 MMSPARSE_SANITIZE=address,undefined "$PYTHON" setup.py --quiet build_ext --inplace

export MMSPARSE_FUZZ_SCALE=${MMSPARSE_FUZZ_SCALE:-10} MMSPARSE_FUZZ_LOG=$PWD/last_call.txt
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-PASSIVE} CUDA_VISIBLE_DEVICES=
# ASan must be loaded first, and it catches exceptions only if the C++ library is there already.
preload="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)"
rm -f "$MMSPARSE_FUZZ_LOG"
(($#)) || set -- tests/ops tests/export/test_ort_fuzz.py
# A sanitiser's report would be lost in pytest's usual capture.
LD_PRELOAD=$preload "$PYTHON" -m pytest -q --capture=sys "$@" || {
    [[ ! -s $MMSPARSE_FUZZ_LOG ]] || echo "The fuzzer's last call: $(cat "$MMSPARSE_FUZZ_LOG")" >&2
    exit 1
}
