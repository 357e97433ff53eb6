#!/usr/bin/env bash
# Configures against an old UCX, and then in the same folder against a newer one.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

# configure_with_ucx MINOR_VERSION
configure_with_ucx() {
  mkdir -p "ucx-$1/include/ucp/api"
  printf '#define UCP_API_MAJOR    1\n#define UCP_API_MINOR    %s\n' "$1" >"ucx-$1/include/ucp/api/ucp_version.h"
  cmake -S "$source_folder" -B out -DBUILD_TESTING=OFF -DUNISONO_CUDA=OFF -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -DCMAKE_PREFIX_PATH="$work/ucx-$1"
}

expect 0 'without RDMA: UCX 1\.12 was too old' configure_with_ucx 12
grep -q 'UNISONO_WHY_NO_UCX=.*UCX 1\.12 was too old' out/compile_commands.json || fail 'the library is not told why'
! grep -q '"file": .*/ucx_' out/compile_commands.json || fail 'it would compile against the old UCX'

expect 0 'RDMA, with UCX 1\.13' configure_with_ucx 13
grep -q '"file": .*/ucx_' out/compile_commands.json || fail 'it would not use the new UCX'
