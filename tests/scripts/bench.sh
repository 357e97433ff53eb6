#!/usr/bin/env bash
# unisono bench and unisono info
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

bench=("$unisono" bench --time 1ms)

expect 0 'size +count +type +op +time +algbw +busbw +#wrong +algorithm' "${bench[@]}" -n 2 -e 64kb
[[ $output =~ \ 8\ +2\ +f32\ +sum\ [0-9.\ ]+\ 0\ +inline && $output =~ 65536\ +16384.*two-shot ]] ||
  fail "$output"

for collective in AllReduce reduce reduce-scatter all_gather alltoall broadcast gather scatter permute; do
  expect 0 'Wrong elements: 0 OK' "${bench[@]}" -c "$collective" -n 3 -s 1K,300K -d BF16 -o avg
  expect 0 'threads.*Wrong elements: 0 OK' "${bench[@]}" -c "$collective" -n 3 -s 1K,300K --threads --in-place
done
expect 0 'Wrong elements: 0 OK' "${bench[@]}" -c sendrecv -n 3 -b 0 -e 1M -f 32
expect 0 'Wrong elements: 0 OK' "${bench[@]}" -c barrier
expect 0 '"ranks": 3,.*"dtype": "i64",.*"bytes": 1024,.*"algorithm": "two-shot"' \
  "$unisono" run -n 3 "${bench[@]}" --json -d int64 -s 1KiB --algorithm two_shot

expect 2 "--max-size: '64X' is not a size.*64MiB" "${bench[@]}" -e 64X
expect 2 "--dtype: 'f31' is not one of .*bf16" "${bench[@]}" -d f31
expect 2 "--collective: 'sum' is not one of .*all_gather" "${bench[@]}" -c sum
expect 2 'avg has no meaning on i32' "${bench[@]}" -d i32 -o avg
expect 2 'more than --max-size' "${bench[@]}" -b 2M -e 1M
expect 2 'needs 4 B at least' "${bench[@]}" -s 3
expect 0 'symmetric.* direct' "${bench[@]}" -n 2 -s 64K --symmetric --in-place
expect 0 'fresh data.*Wrong elements: 0 OK' "${bench[@]}" -n 2 -s 64K --fresh
expect 1 'cannot write' sh -c "'$unisono' info >/dev/full"
expect 2 'leave out' "$unisono" run -n 2 "${bench[@]}" -n 3

expect 0 'version +[0-9]+\.[0-9]+.*SIMD +[A-Z].*cores +[1-9].*host +available' "$unisono" info
expect 0 '"available": true' "$unisono" info --json
expect 0 '^[0-9]+\.[0-9]+\.[0-9]+$' "$unisono" --version
expect 2 'run.*bench.*info' "$unisono"
