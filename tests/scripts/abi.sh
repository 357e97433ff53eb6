#!/usr/bin/env bash
# A released C program still runs on this library, and a C++ program of another ABI fails to load.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

"${2:?give the C compiler}" -std=c11 -Wall -Werror -I "$source_folder/include" \
  "$source_folder/tests/api/released_abi.c" -L "$build/lib" -Wl,-rpath,"$build/lib" -lunisono -o released
expect 0 '^$' ./released
expect 0 'NEEDED.*libunisono\.so\.0]' readelf -d released

nm -DC --defined-only --format=just-symbols "$build/lib/libunisono.so" | grep -v '^unisono_' >symbols
expect 1 '^$' grep -vE '^([a-z ]+ for )?unisono::(cuda::)?abi[0-9]+::' symbols
