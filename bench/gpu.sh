#!/usr/bin/env bash
# From source to results on a machine with an NVIDIA GPU, with no network.
#
#   bench/gpu.sh [build] [compile] [detectors] [verify] [tests] [ops] [layers] [models] [blocks]
#                [sanitize]
#
# The default is all but `sanitize`, which runs compute-sanitizer. `detectors` is the headline: whole
# models beside the best PyTorch, `torch.compile` included, with CUDA graphs on both sides. `compile`
# fills the compilers' caches for it on all cores. `blocks` is the same comparison for the five named
# blocks. Each part but the build has a time limit, given below in seconds.
#
# It needs PyTorch for CUDA, Triton, and what pyproject.toml lists for building and running; the tests
# need pytest. Logs and JSON go to $OUT as they are made. A case or a part that fails, or runs out of
# time, does not stop the next. DEVICE=cpu rehearses the script without a card.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-bench/results/gpu}
device=${DEVICE:-cuda}
target=$([ "$device" = cuda ] && echo gpu || echo baseline)
python=${PYTHON:-python3}
cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) # which obeys those two
mkdir -p "$out"
summary=()
status=0

# part NAME SECONDS COMMAND...
part() {
  local name=$1 limit=$2 start=$SECONDS result=ok
  shift 2
  timeout --kill-after 3 "$limit" "$@" >"$out/$name.log" 2>&1 || { result="FAILED ($?)" && status=1; }
  tail -n 40 "$out/$name.log"
  summary+=("$name: $result in $((SECONDS - start)) s")
}

bench() {
  part "$1" "$2" "$python" -m agrikern bench "$3" --device "$device" --seconds 0.1 \
    --json "$out/$1.json" "${@:4}"
}

compile() {
  "$python" -m bench.detectors --list |
    xargs -P "$cores" -n 1 "$python" -m bench.detectors --device "$device" --prepare
}

# Compiling the kernels is most of the work, so the cases are dealt out to one process a core, the
# detectors first. They fill Triton's cache for the parts that follow.
verify() {
  "$python" - "$cores" <<'EOF' | xargs -P "$cores" -L 1 "$python" -m agrikern verify --target "$target"
import os, sys
from agrikern.testing.catalog import select

filters = [f"{case.name}$" for case in reversed(select())]
cores = int(sys.argv[1])
for core in range(min(cores, len(filters))):
    print(f'--json "{os.environ["out"]}/verify-{core}.json"', *filters[core::cores])
EOF
}

sanitize() {
  part "$1" 280 compute-sanitizer --tool "$1" --error-exitcode 1 \
    "$python" -m agrikern verify op/ --target gpu
}
export -f compile verify
export python device target out cores

# Every part needs the build, so that is not cut short.
for name in ${*:-build compile detectors verify tests ops layers models blocks}; do
  case $name in
    build) part build 0 "$python" setup.py --quiet build_ext --inplace ;;
    compile) OMP_NUM_THREADS=1 part compile 240 bash -c compile ;;
    detectors)
      part detectors 420 "$python" -m bench.detectors --device "$device" --json "$out/detectors.json"
      ;;
    verify) OMP_NUM_THREADS=1 part verify 240 bash -c verify ;;
    tests)
      mapfile -t files < <(grep -rl --include 'test_*.py' mark.gpu tests) # others need extras
      part tests 60 "$python" -m pytest -q -m gpu "${files[@]}"
      ;;
    ops) bench ops 60 op/ ;;
    layers) bench layers 70 layer/ ;;
    models) bench models 120 model/ --batch-size 16 ;;
    blocks)
      bench blocks 420 layer/{ghost,cbam,criss-cross,bifpn-junction,sac}-p --batch-size 16 --compile
      ;;
    sanitize) sanitize memcheck; sanitize racecheck ;;
    *) echo "unknown part: $name" >&2 && exit 2 ;;
  esac
done
"$python" -m agrikern info | tee "$out/info.txt"
printf '%s\n' "${summary[@]}"
exit $status
