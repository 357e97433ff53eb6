#!/usr/bin/env bash
# The folder that scripts/gpu-check packs, rehearsed on the simulator.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

cmake --install "$build" --component gpu-check --prefix packed --strip >/dev/null
(($(du -sm packed | cut -f 1) < 64)) || fail 'the folder is too large'
expect 0 NEEDED readelf -d packed/unisono* packed/simulator/*
! grep -F "$build" <<<"$output" || fail 'it needs the build folder'
check=(packed/gpu-check --simulator)

expect 0 'GpuSmoke +passed.*GpuEachKernel +passed.* 12 passed.*sanitizer +skipped.*compute-sanitizer' \
  "${check[@]}" gpueachkernel sanitizer
[[ -s packed/logs/GpuEachKernel.log ]] || fail 'a suite has no log'
expect 2 "no step 'nonsense'" "${check[@]}" nonsense
SIMULATOR_DEFECT=no_driver expect 1 'no kernel ran' "${check[@]}"

# A suite that hangs must not stop the other suites.
mv packed/unisono_cuda_tests{,.real}
cat >packed/unisono_cuda_tests <<'END'
#!/bin/sh
case $1 in *GpuEachKernel*) sleep 600 ;; esac
exec "$0.real" "$@"
END
chmod +x packed/unisono_cuda_tests
GPU_CHECK_SECONDS=10 expect 1 'GpuEachKernel +FAILED.*limit.*GpuKernels +passed' "${check[@]}" GpuEachKernel GpuKernels
