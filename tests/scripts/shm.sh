#!/usr/bin/env bash
# A tiny /dev/shm is enough, and a killed job leaves no files.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

if [[ ${2:-} != inside ]]; then
  unshare --mount --map-root-user true 2>/dev/null || skip 'cannot make a mount namespace'
  unshare --mount --map-root-user "$source_folder/tests/scripts/shm.sh" "$build" inside
  exit
fi
mount -t tmpfs -o size=1m tmpfs /dev/shm
export TMPDIR=$work

for delay in 0.001 0.01 0.02 0.3; do
  expect 137 '' timeout --signal KILL "$delay" "$unisono" bench -n 3
done
expect 0 'Wrong elements: 0 OK' "$unisono" bench -n 2 -s 128M --time 1ms
left=$(find /dev/shm "$work" -mindepth 1)
[[ -z $left ]] || fail "left behind: $left"
