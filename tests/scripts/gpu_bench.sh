#!/usr/bin/env bash
# Runs `unisono bench` and the GPU race on the simulated devices in the folder $2.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"
export LD_LIBRARY_PATH=$2
small=(--sizes '64,1K' --time 1ms)

expect 0 'nvshmem +available' "$unisono" info
expect 0 'inline' "$unisono" bench --backend cuda -n 2 "${small[@]}"
expect 0 'vendor' "$unisono" bench --backend cuda -n 3 --threads -c all_to_all --in-place "${small[@]}"
expect 0 'Wrong elements: 0 OK' "$unisono" bench --backend nccl -n 2 -c sendrecv "${small[@]}"
expect 0 'Wrong elements: 0 OK' "$unisono" bench --backend nvshmem -n 2 --symmetric -d bf16 "${small[@]}"
expect 0 'direct' "$unisono" bench --backend cuda -n 2 --symmetric --algorithm direct "${small[@]}"
expect 0 ' 64 .*x.*Future::wait adds' "$build/bin/unisono_gpu_race" 2 64

# For each kernel: its sequential trips between GPUs, and its bytes relative to the minimum.
model=(inline 1 '8\.0' inline-two-shot 2 '2\.0' one-shot 3 '4\.0' two-shot 6 '1\.0' multimem 8 '0\.6' direct 6 '1\.0')
expect 0 "$(printf '%s +%s +%s.*' "${model[@]}")" "$build/bin/unisono_gpu_race" --model 8
expect 0 'auto +2 .*auto +2 ' "$build/bin/unisono_gpu_race" --model 8 48K 1M
