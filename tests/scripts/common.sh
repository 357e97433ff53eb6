# shellcheck shell=bash disable=SC2034
# What the script tests share. Each is given the build folder.
set -euo pipefail

build=$(realpath "${1:?give the build folder}")
source_folder=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
unisono=$build/bin/unisono
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work" || exit 1

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

skip() {
  echo "SKIPPED: $*" >&2
  exit 77
}

# expect STATUS PATTERN COMMAND...: the pattern is for stdout and stderr, which are left in $output.
expect() {
  local wanted=$1 pattern=$2 status=0
  shift 2
  output=$("$@" 2>&1) || status=$?
  [[ $status == "$wanted" ]] || fail "$* ended with $status, not $wanted: $output"
  [[ $output =~ $pattern ]] || fail "$* did not print /$pattern/: $output"
}

eventually() {
  for _ in {1..600}; do
    "$@" && return
    sleep 0.05
  done
  fail "never true: $*"
}
