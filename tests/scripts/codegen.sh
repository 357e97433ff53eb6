#!/usr/bin/env bash
# What nvcc makes of the kernels, and that the library needs no CUDA to load.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

nvcc=$2
"$nvcc" -std=c++20 --fmad=false -ccbin "${CXX:-c++}" -ptx -arch=compute_90 -I "$source_folder/include" \
  -I "$source_folder/src" "$source_folder/src/cuda/kernels/all_reduce.cu" -o kernels.ptx

# In each kernel. The build itself fails on a spill, or any other use of local memory.
require() {
  awk -v kernels="$1" -v wanted="$2" '
    /\.entry / { name = $0; if (name ~ kernels) found[name] = 0 }
    name in found && $0 ~ wanted { found[name] = 1 }
    END { for (name in found) { total++; if (!found[name]) exit 1 }; exit total == 0 }' kernels.ptx ||
    fail "a kernel that matches $1 has no $2"
}

require . 'ld(\\.global)?\\.v(4\\.[ub]32|2\\.[ub]64)'
require . 'st(\\.global)?\\.v(4\\.[ub]32|2\\.[ub]64)'
require . 'st\\.release\\.sys'
require . 'ld\\.acquire\\.sys'
require . 'globaltimer'
require '_2\\(' 'multimem\\.ld_reduce'
require '_2\\(' 'multimem\\.st'
require '_2\\(' 'fence\\.proxy\\.alias'
! grep -E '\bfma\.|\.ftz|\.approx|ld\.global\.nc' kernels.ptx || fail 'these could change the bits, or read stale data'
! readelf -d "$build/lib/libunisono.so" | grep -i 'NEEDED.*cuda' || fail 'the library links CUDA'
