#!/usr/bin/env bash
# Launching across hosts: unisono run, and Open MPI's own launcher.
# shellcheck disable=SC2016
# shellcheck source=scripts/lib/hosts.sh
source "$(dirname "$0")/../../scripts/lib/hosts.sh"
isolate_hosts "$0" "$@" && has_hosts=true
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/lib/mpi.sh
source "$source_folder/scripts/lib/mpi.sh"

${has_hosts:-false} || skip 'network namespaces cannot be made'
make_hosts 10
export HOME=$work UCX_TLS=tcp

expect 0 'sum of 6 ranks: 21' run_on_hosts "$unisono" 3 2 "$build/bin/hello"
expect 0 '2 hosts, TCP .*Wrong elements: 0 OK' run_on_hosts "$unisono" 2 1 "$unisono" bench -s 8,1M --time 1ms
expect 0 '^5 6 1$' "$unisono" run -n 2 --nnodes 3 --node-rank 2 --store "file://$work" \
  sh -c '[ $LOCAL_RANK = 0 ] || echo $UNISONO_RANK $UNISONO_SIZE $LOCAL_RANK'
expect 2 'needs --node-rank and --store' "$unisono" run -n 1 --nnodes 2 true
expect 2 'nodes are 0 to 1' "$unisono" run -n 1 --nnodes 2 --node-rank 2 --store 10.0.0.1:1 true
expect 1 'set UNISONO_TOKEN' env HOME=/dev/null "$unisono" run -n 1 --nnodes 2 --node-rank 0 --store 10.0.0.1:1 true

[[ $("$unisono" info) =~ network\ +TCP,\ UCX\ [0-9] ]] || skip 'the last checks need UCX'
# Ranks that leave together must not make UCX print warnings.
expect 0 '^[^W]*sum of 40 ranks: 820[^W]*$' run_on_hosts "$unisono" 10 4 env UNISONO_TRANSPORT=ucx "$build/bin/hello"

# A file that is no library stands in for one that is missing.
touch libucp.so.0
expect 0 'sum of 2 ranks: 3' run_on_hosts "$unisono" 2 1 env LD_LIBRARY_PATH="$work" "$build/bin/hello"
expect 1 'UCX.* is not installed .*Install libucx0' run_on_hosts "$unisono" 2 1 \
  env LD_LIBRARY_PATH="$work" UNISONO_TRANSPORT=ucx "$unisono" bench
rm libucp.so.0

command -v mpiexec.openmpi >/dev/null || skip 'the last checks need Open MPI'
expect 0 'sum of 2 ranks: 3' open_mpi_on_two_hosts mpiexec.openmpi \
  -x UNISONO_STORE=tcp://10.0.0.1:29500 "$build/bin/hello"
mpi_compile mpicxx.openmpi "$source_folder/bench/race.cc" "$build" race
expect 0 '^ordinary 8388608 ' open_mpi_on_two_hosts mpiexec.openmpi "$work/race" ordinary 8388608
