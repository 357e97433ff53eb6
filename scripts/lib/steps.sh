# shellcheck shell=bash disable=SC2034
# Timed steps, and which tests belong to which run. The patterns are for CTest.

# These run only in scripts/test-long.
long_tests='^Long/|^scripts\.(models|mpi)$'

# What another compiler is most likely to change: arithmetic, atomics, exceptions and exported symbols.
clang_tests='^(Kernels|Results|Disagreement|Async|C|Property)\.|^Conformance\..*_3( |$)|^cuda\.GpuSmoke$|^scripts\.(install|run)$'

# step COMMAND...: runs it, and prints its time then and again when the script ends.
step_times=()
step() {
  local start=$SECONDS name=$*
  echo "== ${name:0:80}"
  trap 'printf "== %s\n" "${step_times[@]}" "$(printf "%5d s  in all" $SECONDS)"' EXIT
  "$@"
  step_times+=("$(printf '%5d s  %s' $((SECONDS - start)) "${name:0:80}")")
  echo "== ${step_times[-1]}"
}
