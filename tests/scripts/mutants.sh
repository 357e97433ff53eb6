#!/usr/bin/env bash
# The simulator must catch a kernel that lacks its barrier, or its double buffering.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

toolkit=${2%%;*}
export LD_LIBRARY_PATH=$build/tests/cuda/simulator

# mutate SED_SCRIPT: builds the kernels with that change to crew.cuh, and only for f32.
mutate() {
  rm -rf cuda
  cp -r "$source_folder/src/cuda" .
  sed -i "$1" cuda/kernels/crew.cuh
  ! cmp -s {.,"$source_folder/src"}/cuda/kernels/crew.cuh || fail "$1 changes nothing"
  sed -i '/^UNISONO_KERNELS(float/!{/^UNISONO_KERNELS/d}' cuda/kernels/all_reduce.cu
  "${CXX:-c++}" -std=c++20 -shared -fPIC -fvisibility=hidden -I . -I "$source_folder/include" \
    -I "$toolkit" -I "$toolkit/cccl" "$source_folder/tests/cuda/simulator/kernels.cc" -o mutant.so
}

run_mutant() {
  LD_PRELOAD=$work/mutant.so "$build/bin/unisono_cuda_tests" --gtest_filter='*ManyCalls*oneshot'
}

mutate '/come before the flags/d'
expect 1 'wrong result' run_mutant
mutate '/stage_offset() const/,/}/s/(round_ % 2)/0/'
expect 1 'wrong result' run_mutant
