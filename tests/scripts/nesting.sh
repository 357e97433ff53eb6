#!/usr/bin/env bash
# Which of two launchers counts, as told by the ancestry. Shells stand in for the launchers.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

# This names the launcher and the size, without connecting.
ask=("$unisono" bench --threads)
# shellcheck disable=SC2016
child=(sh -c '"$@"; exit' shell)
# shellcheck disable=SC2016
as_task=(sh -c 'SLURM_TASK_PID=$$ exec "$@"' task)
open_mpi=(env OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=1 PMIX_NAMESPACE=a)
torchrun=(env RANK=0 WORLD_SIZE=3 MASTER_PORT=1 TORCHELASTIC_RUN_ID=a)
slurm=(env SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=1 SLURM_STEP_ID=0)
prterun=(env PMIX_RANK=0 PMIX_NAMESPACE=b)
ours=("$unisono" run -n 1)

expect 2 'Open MPI has started 2' "${torchrun[@]}" "${child[@]}" "${open_mpi[@]}" "${ask[@]}"
expect 2 'torchrun has started 3' "${open_mpi[@]}" "${child[@]}" "${torchrun[@]}" "${ask[@]}"
expect 2 'torchrun, but .* Open MPI' "${open_mpi[@]}" "${torchrun[@]}" "${ask[@]}"

expect 2 'Open MPI has started 2' "${ours[@]}" "${child[@]}" "${open_mpi[@]}" "${ask[@]}"
expect 2 'torchrun has started 3' "${ours[@]}" "${child[@]}" "${torchrun[@]}" "${ask[@]}"
expect 2 'unisono run has started 1' "${torchrun[@]}" "${ours[@]}" "${ask[@]}"
expect 2 'unisono run has started 1' env UNISONO_RANK=0 UNISONO_SIZE=1 "${child[@]}" "${open_mpi[@]}" "${ask[@]}"

expect 2 'Slurm has started 4' "${torchrun[@]}" "${slurm[@]}" "${as_task[@]}" "${child[@]}" "${ask[@]}"
expect 2 'torchrun has started 3' "${torchrun[@]}" "${slurm[@]}" "${ask[@]}"
expect 2 'torchrun has started 3' "${slurm[@]}" "${as_task[@]}" "${child[@]}" "${torchrun[@]}" "${ask[@]}"

expect 2 'how many ranks' "${ours[@]}" "${child[@]}" "${prterun[@]}" "${ask[@]}"
expect 2 'unisono run has started 1' "${prterun[@]}" "${ours[@]}" "${ask[@]}"

expect 2 'Open MPI has started 2' env WORLD_SIZE=8 "${child[@]}" "${open_mpi[@]}" "${ask[@]}"
expect 2 'RANK is not' "${open_mpi[@]}" "${child[@]}" env WORLD_SIZE=8 "${ask[@]}"
expect 2 'rank 0 of 1 by RANK' "${open_mpi[@]}" "${child[@]}" env RANK=0 WORLD_SIZE=1 "${ask[@]}"

# A user's own rank and size may use the store of unisono run, unless another launcher lies between.
own=(env UNISONO_RANK=0 UNISONO_SIZE=5)
expect 2 'has started 5' "${ours[@]}" "${child[@]}" "${own[@]}" "${ask[@]}"
expect 2 'that of an outer unisono run' "${ours[@]}" "${child[@]}" "${open_mpi[@]}" "${own[@]}" "${ask[@]}"
