#!/usr/bin/env bash
# example.sh BUILD NAME RANKS PATTERN
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

expect 0 "$4" "$unisono" run -n "$3" "$build/bin/$2"
