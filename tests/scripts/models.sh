#!/usr/bin/env bash
# Each model holds in every state, and fails once any of the key steps that it lists is removed.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

command -v spin >/dev/null || skip 'it needs SPIN'

verify() {
  spin -a "$@" && "${CC:-cc}" -DSAFETY -w pan.c -o pan && ./pan -m100000 -w22
}

for model in "$source_folder"/tests/models/*.pml; do
  expect 0 'errors: 0' verify "$model"
  [[ $output != *'not completed'* && $output != *'too small'* ]] || fail "$model was cut short: $output"
  echo "${model##*/}: $(grep -m 1 'states, stored' <<<"$output")"
  read -ra steps < <(sed -n 's/.*Key steps: \(.*\) \*\//\1/p' "$model")
  for step in "${steps[@]}"; do
    expect 0 '(assertion violated|invalid end state) .*errors: 1' verify "-DNO_$step" "$model"
  done
done
