#!/usr/bin/env bash
# Builds jaxgather and checks it on this machine's GPU, with no network.
#
#   scripts/gpu_check.sh [COMMAND [FOLDER]]
#
# Each command stops within ten minutes, and writes to FOLDER (results/gpu) as it goes:
#
#   first    (the default) builds, runs every CUDA kernel against NumPy, and times the defaults that
#            no card has timed. It ends with a list of those that lost.
#   second   runs compute-sanitizer on the kernels, and then the benchmark's long groups.
#   suite    runs the whole suite. It needs the packages of the extra "test".
#   scaling  times the CPU kernels on 2, 8 and all of this machine's threads.
#
# The Python in $PYTHON needs JAX for CUDA, NumPy and pytest, and to build, scikit-build-core,
# nanobind, CMake, Ninja and nvcc. With no GPU this is a rehearsal on the emulator, of the jaxgather
# that is installed. In a copy with no git, set $COMMIT for the results to name.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
command=${1:-first}
out=$(realpath -m "${2:-results/gpu}")
python=${PYTHON:-python3}
case $command in
  first) steps=(build kernels defaults) ;;
  second) steps=(build sanitizer groups) ;;
  suite | scaling) steps=(build "$command") ;;
  *) echo "COMMAND must be first, second, suite or scaling, got $command" >&2 && exit 2 ;;
esac
deadline=560  # in seconds, which leaves time for the verdict

mkdir -p "$out"
log=$out/$command.log summary=$out/$command.txt site=$PWD/build/gpu-check
: >"$log"
nvidia-smi -L >"$summary" 2>/dev/null && has_gpu=true || has_gpu=false
$has_gpu || echo "No GPU: this is a rehearsal, and its times mean nothing" >"$summary"
$has_gpu && export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false TF_CPP_MIN_LOG_LEVEL=2
commit=${COMMIT:-$(git describe --always --dirty --exclude '*' 2>/dev/null || echo unknown)}
workers=$(($(nproc) < 12 ? $(nproc) : 12))
pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider)

# Runs a command for at most $1 seconds, and never past the deadline.
within() {
  local left=$((deadline - SECONDS))
  [ "$left" -gt 0 ] || return 124
  timeout --kill-after 5 "$(($1 < left ? $1 : left))" "${@:2}"
}

# Waits for these processes. A failure counts before a lack of time.
all_pass() {
  local worst=0
  for job in "$@"; do
    wait "$job"
    case $? in
      0) ;;
      124 | 137) [ "$worst" = 1 ] || worst=124 ;;
      *) worst=1 ;;
    esac
  done
  return "$worst"
}

build() {
  local digest
  digest=$("$python" -P jaxgather/_backends/sources.py)
  if $has_gpu && [ "$(cat "$site/jaxgather/sources.sha256" 2>/dev/null)" != "$digest" ]; then
    rm -rf "$site"
    JAXGATHER_CUDA=ON CUDAARCHS=${CUDAARCHS:-native} within 200 "$python" -m pip install \
      --no-build-isolation --no-deps --no-index --target "$site" . || return
  fi
  within 30 "$python" -m jaxgather || return
  ! $has_gpu || within 30 "$python" \
    -c 'import jax; assert jax.default_backend() == "gpu", "JAX must use the GPU"'
}

kernels() {
  local tests=(tests/kernels/test_every_cuda_kernel.py) jobs=()
  # CI runs these others on the emulator anyway.
  $has_gpu && tests+=(tests/kernels/test_{gpu,cuda_candidates,kernels}.py
    tests/backends/test_overlap.py)
  for part in $(seq "$workers"); do
    within 130 "${pytest[@]}" "${tests[@]}" -k "not cpu and not h100" --part "$part/$workers" &
    jobs+=($!)
  done
  all_pass "${jobs[@]}"
}

defaults() {
  local run=(benchmarks.defaults --commit "$commit" --out "$out/defaults.json")
  $has_gpu || run=(tests.rehearsal "${run[@]}" --edges 4096 --seconds 0)
  rm -f "$out/defaults.json"
  within "$deadline" "$python" -m "${run[@]}"
}

sanitizer() {
  local tests=(tests/kernels/test_every_cuda_kernel.py) jobs=()
  if ! $has_gpu; then
    within 240 "${pytest[@]}" "${tests[@]}"  # the emulator checks bounds and races itself
    return
  fi
  # It may be missing, and some sandboxes refuse it the device.
  within 60 compute-sanitizer --error-exitcode 1 --report-api-errors no "$python" \
    -c 'import jax; jax.numpy.ones(8).block_until_ready()' || return 77
  for tool in memcheck racecheck synccheck; do
    # Without its pool, XLA gives each buffer an allocation of its own for memcheck to guard.
    XLA_PYTHON_CLIENT_ALLOCATOR=platform within 240 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=jaxgather \
      "${pytest[@]}" "${tests[@]}" &
    jobs+=($!)
  done
  all_pass "${jobs[@]}"
}

groups() {
  local run=(benchmarks forward gradient sum traps models ragged sparse direct chunks)
  $has_gpu || run=(tests.rehearsal benchmarks small --seconds 0.01)
  within "$deadline" "$python" -m "${run[@]}" --commit "$commit" --out "$out"
}

suite() {
  # Sharding is tested on CPU devices, and the toolchain's tests need no GPU.
  within "$deadline" "${pytest[@]}" -n "$workers" --cases sample -m "not toolchain" \
    --ignore-glob "*sharding.py"
}

scaling() {
  local chosen=(gradient "f32 pairs" sum "embedding f32" "graph convolution")
  for count in $(printf '%s\n' 2 8 "$(nproc)" | sort -nu); do
    [ "$count" -le "$(nproc)" ] || continue
    cores=$("$python" -c "import os; print(*sorted(os.sched_getaffinity(0))[:$count], sep=',')")
    JAX_PLATFORMS=cpu within 180 taskset -c "$cores" "$python" -m benchmarks --commit "$commit" \
      --out "$out/scaling-$count" --seconds 0.1 "${chosen[@]}" || return
  done
}

status=0
for step in "${steps[@]}"; do
  start=$SECONDS
  echo "== $step" >>"$log"
  "$step" >>"$log" 2>&1
  case $? in
    0) result=passed ;;
    77) result="COULD NOT RUN HERE" ;;
    124 | 137) result="RAN OUT OF TIME" status=1 ;;
    *) result=FAILED status=1 ;;
  esac
  echo "$step $result in $((SECONDS - start)) s" >>"$summary"
  [ "$step" != build ] || [ "$result" = passed ] || break
done
if [ "$step" = defaults ] && [ -f "$out/defaults.json" ]; then
  JAX_PLATFORMS=cpu "$python" -m benchmarks.defaults --verdict "$out/defaults.json" \
    >>"$summary" 2>>"$log"
fi
[ $status = 0 ] || tail -n 40 "$log"
cat "$summary"
exit $status
