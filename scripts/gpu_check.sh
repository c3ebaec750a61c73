#!/usr/bin/env bash
# Tests and benchmarks the plugin on a GPU, with no network.
set -uo pipefail

# Each part, with its time limit in seconds. The limits of one group add up to at most
# GROUP_SECONDS, so that a group fits in a job of ten minutes and no part can starve another.
GROUP_SECONDS=540
GROUP_NAMES=(core tests sanitizer benchmarks rivals)
declare -A PARTS_OF=(
  [core]='test-routed:60 bench-layer:80 test-fp8:90 self-check:70 train:150 test-cuda:90'
  [tests]='test-inductor:140 test-megatron-graphs:120 test-outside:70 test-triton:120 test-te:50
    test-torch:40'
  [sanitizer]='sanitize-cuda:180 sanitize-moves:240'
  [benchmarks]='bench-per-expert:80 bench-cuda:120 bench-fp8:100 bench-fp8-layer:60
    bench-gather:30 bench-router:30 bench-launches:40 bench-triton:50 bench-torch:30'
  # These compile or autotune for minutes, so they never share a time limit with our own figures.
  [rivals]='bench-liger:260 bench-sonicmoe:160 bench-deepgemm:120'
)
declare -A LIMITS
for group in "${GROUP_NAMES[@]}"; do
  names=()
  for entry in ${PARTS_OF[$group]}; do
    names+=("${entry%:*}")
    LIMITS[${entry%:*}]=${entry#*:}
  done
  PARTS_OF[$group]=${names[*]}
  PARTS_OF[all]+=" ${names[*]}"
done

usage() {
  cat >&2 <<EOF
usage: scripts/gpu_check.sh [--out FOLDER] [--time-limit SECONDS] [--rehearse] [GROUP | PART ...]
  --out         where logs and results go (default: gpu-check)
  --time-limit  for each part, in place of its own
  --rehearse    run a sliver of each part on the CPU, to check this script
The default group is core, and 'all' is every group. Each takes at most $GROUP_SECONDS seconds:
EOF
  for group in "${GROUP_NAMES[@]}"; do printf '  %-12s  %s\n' "$group" "${PARTS_OF[$group]}" >&2; done
  exit 2
}

LAYER_TESTS=(tests/backends/{test_conformance,gpu/test_{real_sizes,bad_counts}}.py)
LAYER_TESTS+=(tests/layer/test_graphs.py)
SANITIZED='ragged_edges and per_expert or test_counts or test_main_grad and add'
MOVES='(routed_edges or routed_step and per_expert) and (cuda_sm90 or triton_pointers and copied)'
MOVES+=' or plain_forms_bits and a_map-70-45'
LAYER_SHAPES='fine-grained qwen3-30b-ep16'

out=gpu-check limit='' rehearse='' parts=()
while [[ $# -gt 0 ]]; do
  case $1 in
    --out) [[ -n ${2:-} ]] || usage; out=$2; shift ;;
    --time-limit) [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || usage; limit=$2; shift ;;
    --rehearse) rehearse=1 ;;
    *) [[ -n $1 && -n ${LIMITS[$1]:-}${PARTS_OF[$1]:-} ]] || { echo "unknown part: $1" >&2; usage; }
      read -ra names <<<"${PARTS_OF[$1]:-$1}"
      parts+=("${names[@]}") ;;
  esac
  shift
done
by_default=$((${#parts[@]} == 0))
((!by_default)) || read -ra parts <<<"${PARTS_OF[core]}"
mkdir -p "$out" && out=$(cd "$out" && pwd) || exit 2

# Naming an interpreter keeps environment.sh from installing anything.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2
[[ -n ${PYTHON:-} || ! -x .venv/bin/python ]] || PYTHON=$PWD/.venv/bin/python
PYTHON=${PYTHON:-python3}
source scripts/environment.sh
export MOE_PLUGIN_SELF_CHECK=0 # the parts check more, and two of them turn it back on

if [[ $rehearse ]]; then
  export CUDA_VISIBLE_DEVICES='' TRITON_INTERPRET=1
  device='none (a rehearsal on the CPU)'
  workers=0 sliver=' and (probs_dtype and float64 or half_precision)' sanitizer=()
else
  unset TRITON_INTERPRET
  probe='import torch; gpu = torch.cuda.get_device_properties(0)
print(*(not torch.version.hip and gpu.major in majors for majors in ((8, 9), (9, 10))), gpu.name)'
  if ! read -r cuda_runs fp8_runs device < <("$PYTHON" -c "$probe" 2>/dev/null); then
    echo "$PYTHON has no PyTorch that sees a GPU; set PYTHON to one that does, or pass --rehearse" >&2
    exit 2
  fi
  # Compiling takes most of the tests' time, so they spread over the cores.
  workers=$(($(nproc) < 12 ? $(nproc) : 12))
  sliver=''
  # With no caching allocator, every tensor has bounds of its own.
  sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1)
  sanitizer+=(--report-api-errors no) # cuda-bindings probes for functions that a driver may lack
fi

has_module() { "$PYTHON" -c "import importlib.util as u; assert u.find_spec('$1')" &>/dev/null; }

why_skipped() {
  local gate='from tests.support.te_layers import reasons_against as r; print(*r()[:1], end="")'
  case $1 in
    test-te) "$PYTHON" -c "$gate" 2>/dev/null ;;
    bench-liger) has_module liger_kernel || echo "liger_kernel is not installed" ;;
    bench-sonicmoe) has_module sonicmoe || echo "sonicmoe is not installed" ;;
    bench-deepgemm) has_module deep_gemm || echo "deep_gemm is not installed" ;;
  esac
  [[ ! $rehearse ]] || return 0
  case $1 in
    bench-fp8* | bench-deepgemm) [[ $fp8_runs == True ]] || echo "triton has no FP8 kernels for this GPU" ;;
    *-cuda) [[ $cuda_runs == True ]] || { echo "the cuda backend has no kernels for this GPU"; return; } ;;
  esac
  [[ $1 != sanitize-* ]] || command -v compute-sanitizer >/dev/null || echo "no compute-sanitizer"
}

# These two set `command`.
pytest_of() { # which tests, and their files
  command=(pytest -v --numprocesses "$workers" -m '' "${@:2}" -k "$1")
}

bench_of() { # the part, its shapes, and further options
  local sizes=(--repeats 5 --shape)
  read -ra shapes <<<"$2"
  [[ ! $rehearse ]] || sizes=(--repeats 1 --shape) shapes=(64x32x4x256)
  command=(moe_plugin bench "${sizes[@]}" "${shapes[@]}" "${@:3}" --output "$out/$1.json")
}

run_part() {
  local name=${1#*-} wrapper=() command shapes
  # The emulator lives in the tests, so on a CPU the benchmark has only a stubbed driver for cuda.
  local ceilings=(--peer gemms dense grouped_mm sequential) stubbed=()
  [[ $rehearse ]] && ceilings=(--peer loop) stubbed=(--mode host)
  local peers=(sequential transformers)
  [[ $1 != bench-layer ]] || ! has_module transformer_engine || peers+=(te_grouped te_op_fuser)
  case $1 in
    bench-layer) bench_of "$1" "$LAYER_SHAPES" --mode layer --backend auto --peer "${peers[@]}" ;;
    bench-per-expert) bench_of "$1" 'qwen3-30b-8k qwen3-30b-ep16' --mode layer --backend auto --peer \
      --layout per_expert ;;
    bench-gather) wrapper=(env MOE_PLUGIN_FUSED_GATHER=1)
      bench_of "$1" fine-grained --mode layer --backend auto --peer ;;
    bench-router) bench_of "$1" fine-grained --mode layer --backend auto --narrow-router --peer ;;
    bench-liger | bench-sonicmoe) bench_of "$1" fine-grained --mode layer --backend auto --peer "$name" ;;
    bench-deepgemm) bench_of "$1" deepseek-v3 --fp8 blockwise --backend auto --peer deepgemm ;;
    test-routed) pytest_of "test${sliver:+_routed_edges and torch} and not compile" tests/backends/test_{routing,sort}.py ;;
    bench-fp8) bench_of "$1" "deepseek-v3 qwen3-30b $(echo 2048x768x16x{4096,32768})" \
      --fp8 blockwise --backend auto --peer ;;
    bench-fp8-layer) bench_of "$1" deepseek-v3 --mode layer --fp8 blockwise --backend auto --peer ;;
    test-outside) pytest_of "${sliver:+torch and }under_the_compiler or on_the_gpus" \
      tests/{backends/test_routing,test_transformers}.py ;;
    bench-launches) bench_of "$1" 'qwen3-30b-ep16 small-batch' --backend triton \
      --peer triton_dispatch "${stubbed[@]}" ;;
    bench-cuda) bench_of "$1" 'fine-grained deepseek-v3 gpt-oss qwen3-235b qwen3-30b-ep16 qwen3-30b mixtral' \
      --backend cuda "${ceilings[@]}" "${stubbed[@]}" ;;
    bench-*) bench_of "$1" 'fine-grained gpt-oss' --backend "$name" --peer loop grouped_mm ;;
    self-check) pytest_of "this_gpu_passes${sliver:+ or a_pass_is_cached}" \
      tests/backends/gpu/test_self_check.py ;;
    train) pytest_of "test$sliver" tests/training/test_on_device.py ;;
    test-inductor) pytest_of "inductors_graphs${sliver:+ or graphs_pool}" \
      tests/backends/gpu/test_capture.py ;;
    test-megatron-graphs) pytest_of test tests/backends/gpu/test_megatron_graphs.py ;;
    test-te) pytest_of test tests/backends/te/test_{conformance,layer,fp8}.py ;;
    test-fp8) pytest_of "${sliver:+other_dtypes and }not transformer_engine" tests/backends/fp8 ;;
    # "torch" is in nearly every test's dtype.
    test-torch) pytest_of "not triton and not cuda$sliver" "${LAYER_TESTS[@]}" ;;
    test-*) pytest_of "$name$sliver" "${LAYER_TESTS[@]}" ;;
    sanitize-cuda) wrapper=("${sanitizer[@]}")
      workers=0 pytest_of "cuda${sliver:- and ($SANITIZED)}" "${LAYER_TESTS[0]}" ;;
    # The sort, the gather and the combine, and the GEMMs that gather.
    sanitize-moves) wrapper=("${sanitizer[@]}")
      workers=0 pytest_of "($MOVES)${sliver:+ and one and slot}" tests/backends/test_{routing,sort}.py ;;
  esac
  local seconds=${limit:-${LIMITS[$1]}}
  timeout --kill-after 2 "$seconds" "${wrapper[@]}" "$PYTHON" -u -m "${command[@]}"
}

# A benchmark writes its own.
write_json() {
  local tests
  tests=$(tail -n 1 "$out/$1.log" | grep -oE '[0-9]+ (passed|failed|skipped|errors?)' | paste -sd,)
  printf '{"part": "%s", "device": "%s", "verdict": "%s", "tests": "%s", "seconds": %d}\n' \
    "$1" "$device" "$2" "${tests//,/, }" "$3" >"$out/$1.json"
}

failed=0
echo "GPU: $device" | tee "$out/summary.txt"
for part in "${parts[@]}"; do
  started=$SECONDS
  rm -f "$out/$part".{json,log}
  if reason=$(why_skipped "$part") && [[ $reason ]]; then
    printf '%-20s skipped: %s\n' "$part" "$reason" | tee -a "$out/summary.txt"
    continue
  fi
  run_part "$part" >"$out/$part.log" 2>&1 </dev/null
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict='TIMED OUT' failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  if [[ $verdict == passed && $(tail -n 1 "$out/$part.log") =~ ^=+\ [0-9]+\ skipped ]]; then
    verdict='ALL SKIPPED' # pytest exits with 0 although it checked nothing
  fi
  lines=25
  [[ $part == bench-* ]] || { lines=1; write_json "$part" "$verdict" $((SECONDS - started)); }
  printf '%-20s %s in %d s\n' "$part" "$verdict" $((SECONDS - started)) | tee -a "$out/summary.txt"
  tail -n $lines "$out/$part.log" | sed 's/^/    /' | tee -a "$out/summary.txt"
  (cd "$out" && tar -czf all.tar.gz --exclude all.tar.gz -- *) # one file to carry home
done
echo "Logs and results are in $out. To publish: cp $out/*.json docs/results/ && scripts/publish_results.py"
((!by_default)) || echo "That was the group core. The others are: ${GROUP_NAMES[*]:1}"
exit $failed
