# shellcheck shell=bash disable=SC2034
# Timed steps, and which tests belong to which run. The patterns are for CTest.

# These run only in scripts/test-long.
long_tests='^Long/|^scripts\.(models|mpi)$'

# What another compiler is most likely to change: arithmetic, atomics, exceptions and exported symbols.
clang_tests='^(Kernels|Results|Disagreement|Async|C|Property)\.|^Conformance\..*_3( |$)|^cuda\.GpuSmoke$|^scripts\.(install|run)$'

# step COMMAND...: runs the command, and prints its time, both then and when the script ends.
step_times=()
step() {
  local start=$SECONDS name=$*
  echo "== ${name:0:80}"
  trap 'printf "== %s\n" "${step_times[@]}" "$(printf "%5d s  in all" $SECONDS)"' EXIT
  "$@"
  step_times+=("$(printf '%5d s  %s' $((SECONDS - start)) "${name:0:80}")")
  echo "== ${step_times[-1]}"
}

# run_ctest PRESET [CTEST_ARGUMENTS...]: also records the skips for scripts/check-skips. CTest does
# not see skips inside a test that runs a whole GoogleTest suite, so those are read from the output.
run_ctest() {
  local results=$PWD/build/$1/results.xml
  ctest --preset "$1" --parallel "$(nproc)" --output-junit "$results" "${@:2}" || return
  [[ -n ${SKIP_LOG:-} ]] || return 0
  {
    sed -nE 's/^\[  SKIPPED \] ([^ ,]+).* \([0-9]+ ms\)$/\1/p' "build/$1/Testing/Temporary/LastTest.log"
    sed -nE 's/.*<testcase name="([^"]+)".* status="(notrun|disabled)".*/\1/p' "$results"
  } | LC_ALL=C sort -u | sed "s/^/$1: /" >>"$SKIP_LOG"
}
