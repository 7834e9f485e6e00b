#!/usr/bin/env bash
# Builds jaxgather and checks it on this machine's GPU, with no network. Each step takes under ten
# minutes.
#
#   scripts/gpu_check.sh [FOLDER [STEP ...]]
#
# The steps are build, tests, programs, ragged, sparse, autotune, benchmark and sanitizer.
#
# The Python in $PYTHON needs JAX with CUDA 13, nanobind, scikit-build-core, pytest, pytest-xdist,
# hypothesis, flatbuffers and optax; PyTorch is timed if it is there. With no GPU this is a rehearsal on
# the emulator. Without the build step, the jaxgather that is importable is checked.
set -uo pipefail
cd "$(dirname "$0")/.."
out=$(realpath -m "${1:-results/gpu}")
steps=("${@:2}")
[ ${#steps[@]} -gt 0 ] || steps=(build tests programs ragged sparse autotune benchmark sanitizer)
python=${PYTHON:-python3}
mkdir -p "$out"
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false TF_CPP_MIN_LOG_LEVEL=2
nvidia-smi -L >"$out/summary.txt" 2>/dev/null && has_gpu=true || has_gpu=false
$has_gpu || echo "No GPU: this is a rehearsal" >"$out/summary.txt"

export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider)

build() {
  local site="$PWD/build/gpu-check"
  rm -rf "$site"
  JAXGATHER_CUDA=ON "$python" -m pip install --no-build-isolation --no-deps --no-index \
    --target "$site" . || return
  export PYTHONPATH="$PYTHONPATH:$site"
  "$python" -m jaxgather
}

tests() {
  local workers=$(($(nproc) < 14 ? $(nproc) : 14))
  # These include tests/test_overlap.py, whose wrong results only a real GPU can show.
  # Sharding is tested on CPU devices, and the toolchain's tests need no GPU.
  timeout 280 "${pytest[@]}" -n "$workers" -m "not toolchain" --ignore-glob "*sharding.py"
}

sanitizer() {
  local kernel_tests=(-m kernels tests/test_kernels.py tests/test_ragged.py tests/test_sparse_grad.py)
  if ! $has_gpu; then
    "${pytest[@]}" "${kernel_tests[@]}" -k emulator
    return
  fi
  local jobs=() failed=0
  for tool in memcheck racecheck synccheck; do
    # Without its pool, XLA gives each buffer an allocation of its own for memcheck to guard.
    XLA_PYTHON_CLIENT_ALLOCATOR=platform timeout 200 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=jaxgather \
      "${pytest[@]}" "${kernel_tests[@]}" -k cuda 2>&1 | sed "s/^/$tool: /" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || failed=1; done
  return $failed
}

# Arguments: the folder for the results, what to run as a rehearsal, and then what to run on a GPU.
timed() {
  if $has_gpu; then
    timeout 540 "$python" -m benchmarks --out "$out/$1" "${@:3}"
  else
    "$python" -m benchmarks --out "$out/$1" "$2" --seconds 0.01 --autotune 1
  fi
}

programs() { timed programs "last token" traps direct models; }

ragged() { timed ragged "max of bags" ragged; }

sparse() { timed sparse "200k rows" sparse; }

# Its log shows every race, and so where the default choices are wrong on this card.
autotune() { timed autotune "weighted bags" models --autotune 20; }

benchmark() { timed . small forward gradient forms sum model sum-gradient spread odd small; }

status=0
for step in "${steps[@]}"; do
  start=$SECONDS
  if "$step" >"$out/$step.log" 2>&1; then result=passed; else result=FAILED status=1; fi
  echo "$step $result in $((SECONDS - start)) s: $(tail -n 1 "$out/$step.log")" >>"$out/summary.txt"
  [ "$step $result" != "build FAILED" ] || break
done
cat "$out/summary.txt"
exit $status
