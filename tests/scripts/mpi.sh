#!/usr/bin/env bash
# Under each real MPI: connect() from its environment, connect_mpi(), and the race.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/lib/mpi.sh
source "$source_folder/scripts/lib/mpi.sh"

export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
tried=0
for suffix in .openmpi .mpich ''; do
  if ! command -v "mpicxx$suffix" >/dev/null || [[ $suffix == '' && $tried != 0 ]]; then continue; fi
  tried=$((tried + 1))
  expect 0 'sum of 3 ranks: 6' mpi_run "mpiexec$suffix" -n 3 "$build/bin/hello"
  mpi_compile "mpicxx$suffix" "$source_folder/examples/with_mpi.cc" "$build" with_mpi
  expect 0 'bf16 sum over 2 ranks: 3' mpi_run "mpiexec$suffix" -n 4 ./with_mpi
  ((tried == 1)) || continue
  mpi_compile "mpicxx$suffix" "$source_folder/bench/race.cc" "$build" race
  expect 0 '^ordinary 1048576( [0-9.]+){3}.symmetric .*in-place ' mpi_run "mpiexec$suffix" -n 2 ./race 1048576 \
    ordinary symmetric threads bare-loop all-gather reduce-scatter all-to-all broadcast bf16 unaligned in-place
done
((tried == 2)) || skip "it needs both Open MPI and MPICH, and found $tried"
