#!/usr/bin/env bash
# The simulator must catch each way of breaking the kernels' synchronisation, made in their PTX.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"
export LD_LIBRARY_PATH=$build/tests/cuda/simulator
ulimit -c 0

# mutant TESTS PATTERN REPLACEMENT
mutant() {
  SIMULATOR_MUTATION="$2=>$3" expect 1 'data race' "$build/bin/unisono_cuda_tests" --gtest_filter="$1"
}

staged='*ManyCalls*/twoshot'
mutant "$staged" 'st\.release\.sys\.b64' st.relaxed.sys.b64
mutant "$staged" 'ld\.acquire\.sys\.b64' ld.relaxed.sys.b64
mutant "$staged" 'st\.release\.sys\.b64' st.release.gpu.b64
mutant "$staged" 'ld\.acquire\.sys\.b64' ld.acquire.gpu.b64
mutant "$staged" 'bar\.sync\s+0;' ''
# nvcc finds a block's stage by putting the block's index above the parity of the round.
mutant '*ManyCalls*/oneshot' '(bfi\.b64\s+%rd\d+,\s*%rd\d+),\s*%rd\d+,\s*1,' "\$1, 0, 1,"

mutant '*EachKernel*/threads_inline' 'st\.relaxed\.sys\.global' st.global
mutant '*EachKernel*/threads_inline' 'relaxed\.sys\.global' relaxed.gpu.global
mutant '*EachKernel*/threads_inlinetwoshot' 'st\.relaxed\.sys\.global' st.global
mutant '*EachKernel*/threads_direct' 'fence\.acq_rel\.sys' fence.acq_rel.gpu
mutant '*EachKernel*/threads_multimem' 'fence\.proxy\.alias;' ''
