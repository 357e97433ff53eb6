#!/usr/bin/env bash
# Each kind of skip under CTest reaches scripts/check-skips, and fails it unless it is allowed.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/lib/steps.sh
source "$source_folder/scripts/lib/steps.sh"

mkdir -p build/asan
echo '{"version": 3, "configurePresets": [{"name": "asan", "binaryDir": "build/asan"}],
       "testPresets": [{"name": "asan", "configurePreset": "asan"}]}' >CMakePresets.json
cat >build/asan/CTestTestfile.cmake <<'END'
add_test(passes true)
add_test(allowed echo "[  SKIPPED ] HostsCases.ALongWaitLeavesTheCoreIdle (0 ms)")
add_test(suite echo "[  SKIPPED ] Suite.Case/1 (0 ms)")
add_test(script sh -c "exit 77")
set_tests_properties(script PROPERTIES SKIP_RETURN_CODE 77)
END

export SKIP_LOG=$work/skips
expect 0 '100% tests passed' run_ctest asan -R 'passes|allowed'
expect 0 '^$' "$source_folder/scripts/check-skips" skips
expect 0 '100% tests passed' run_ctest asan
expect 1 '^asan: Suite.Case/1.asan: script.These tests were skipped' "$source_folder/scripts/check-skips" skips
expect 1 'No such file' "$source_folder/scripts/check-skips" missing
