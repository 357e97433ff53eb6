#!/usr/bin/env bash
# What nvcc has made of the kernels in the fatbin, and that the library needs no CUDA to load. The
# build itself fails on a spill, or any other use of local memory.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

expect 0 NEEDED readelf -d "$build/lib/libunisono.so"
! grep -i 'NEEDED.*cuda' <<<"$output" || fail 'the library links CUDA'
fatbin=$build/src/kernels.fatbin
grep -aq 'ld\.acquire\.sys' "$fatbin" || fail 'the fatbin has no PTX that can be searched'
! grep -aE '\bfma\.|\.ftz|\.approx|ld\.global\.nc' "$fatbin" || fail 'these could change the bits, or read stale data'

PATH+=:$source_folder/build/site-packages/nvidia/cu13/bin
command -v cuobjdump >/dev/null || skip 'this needs cuobjdump and nvdisasm, which scripts/test installs'
cuobjdump --dump-sass "$fatbin" >kernels.sass
python3 "$source_folder/tests/scripts/check_sass.py" <kernels.sass
