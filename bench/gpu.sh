#!/usr/bin/env bash
# From source to results on a machine with an NVIDIA GPU, with no network. It takes at most
# 8 minutes after the build, which is about two minutes on two cores and spreads over all.
#
#   bench/gpu.sh [build] [verify] [tests] [ops] [layers] [models] [sanitize]
#
# The default is all but `sanitize`, which runs compute-sanitizer and takes minutes of its own.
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

# Compiling the kernels is most of the work, so each op and each detector gets a process of its own.
# They fill Triton's cache for the parts that follow.
verify() {
  "$python" -c 'from agrikern.testing.catalog import groups; print(*groups(), sep="\n")' |
    xargs -P "$(nproc)" -I {} sh -c \
      '"$python" -m agrikern verify "$0" --target "$target" --json "$out/verify-$(basename "$0").json"' {}
}

sanitize() {
  part "$1" 280 compute-sanitizer --tool "$1" --error-exitcode 1 \
    "$python" -m agrikern verify op/ --target gpu
}
export -f verify
export python target out

# The limits after the build add up to 460 s. Every part needs the build, so that is not cut short.
for name in ${*:-build verify tests ops layers models}; do
  case $name in
    build) part build 0 "$python" setup.py --quiet build_ext --inplace ;;
    verify) OMP_NUM_THREADS=1 part verify 150 bash -c verify ;;
    tests)
      mapfile -t files < <(grep -rl --include 'test_*.py' mark.gpu tests) # others need extras
      part tests 60 "$python" -m pytest -q -m gpu "${files[@]}"
      ;;
    ops) bench ops 60 op/ ;;
    layers) bench layers 70 layer/ ;;
    models) bench models 120 model/ --batch-size 16 ;;
    sanitize) sanitize memcheck; sanitize racecheck ;;
    *) echo "unknown part: $name" >&2 && exit 2 ;;
  esac
done
"$python" -m agrikern info | tee "$out/info.txt"
printf '%s\n' "${summary[@]}"
exit $status
