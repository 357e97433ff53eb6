#!/usr/bin/env bash
# connect() under real launchers, alone and nested, on two hosts. scripts/test-long installs them.
#
#   launchers.sh BUILD_FOLDER PYTHON_WITH_TORCH FOLDER_OF_PRTERUN
# shellcheck disable=SC2016
# shellcheck source=scripts/lib/hosts.sh
source "$(dirname "$0")/../../scripts/lib/hosts.sh"
isolate_hosts --pid --fork --kill-child --mount-proc "$0" "$@" && has_hosts=true
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/lib/mpi.sh
source "$source_folder/scripts/lib/mpi.sh"
# shellcheck source=scripts/lib/slurm.sh
source "$source_folder/scripts/lib/slurm.sh"

${has_hosts:-false} || fail 'namespaces cannot be made. This needs root'
make_hosts 2
name_hosts "$work" 2
start_slurm "$work" 2

export UNISONO_TIMEOUT=60s OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 TMPDIR=$work
export hello=$build/bin/hello
torchrun=("$2" -m torch.distributed.run --no-python)
open_mpi=(mpiexec.openmpi --oversubscribe --bind-to none)
open_mpi_5=("$3/mpiexec" --map-by :oversubscribe --bind-to none)
prterun=("$3/prterun" --allow-run-as-root --map-by :oversubscribe --bind-to none)
mpich=(mpiexec.mpich -launcher fork)
ours=("$unisono" run --no-bind)
pod=(env RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500)
batch=(sh -c 'sbatch --quiet --wait --output out "$@"; status=$?; cat out; exit $status' sbatch)

# groups SIZES COMMAND...: the command forms groups of exactly these sizes, and each has the right sum.
groups() {
  local size wanted=
  for size in $1; do wanted+="sum of $size ranks: $((size * (size + 1) / 2))"$'\n'; done
  shift
  echo "${*//$build\/bin\//}"
  expect 0 '' on_host 1 timeout 120 "$@"
  [[ $(grep -o 'sum of.*' <<<"$output")$'\n' == "$wanted" ]] || fail "$* did not print $wanted: $output"
}

# refused PATTERN COMMAND...
refused() {
  echo "refused: ${*//$build\/bin\//}"
  output=$(on_host 1 timeout 120 "${@:2}" 2>&1) && fail "${*:2} succeeded: $output"
  [[ $output =~ $1 && $output != *'sum of'* ]] || fail "${*:2} did not print only /$1/: $output"
}

# Slurm
groups 3 srun -N1 -n3 "$hello"
groups '4 4' srun -N2 -n4 sh -c '$hello && $hello'
groups 3 srun -N2 -n3 --mpi=pmi2 "$hello"
groups 3 srun -N2 -n3 --mpi=pmix "$hello"
groups '4 4' srun -N2 -n4 --mpi=pmix "$build/bin/unisono_steps" load connect init connect barrier finalize
groups 3 srun -n1 -w host2 "$hello" : -n2 -w host1 "$hello"
groups 3 salloc -N2 -n16 srun -n1 "$hello" : -n2 "$hello"
groups 3 srun -n3 --distribution=arbitrary -w host2,host1,host2 "$hello"
groups 1 "${batch[@]}" -n4 --wrap "$hello"
groups 1 srun -n2 sh -c '[ $SLURM_PROCID = 1 ] || "$@"' submit "${batch[@]}" -n3 --wrap "$hello"
groups 4 "${batch[@]}" -N2 -n4 --wrap 'WORLD_SIZE=$SLURM_NTASKS srun $hello'
groups 2 srun -N2 -n2 sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 exec $hello'
groups 2 srun -N2 -n2 sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=host1 MASTER_PORT=29500 exec $hello'
groups 3 srun -N1 -n3 sh -c 'RANK=$((2 - SLURM_PROCID)) WORLD_SIZE=3 MASTER_PORT=29500 $hello; exit'
groups 2 "${pod[@]}" srun -N2 -n2 "$hello"
groups '2 2' env UNISONO_STORE="file://$work/store" sh -c 'srun -N2 -n2 $hello & srun -N2 -n2 $hello; wait'

# MPI
for launcher in open_mpi open_mpi_5 mpich; do
  declare -n mpi=$launcher
  groups 3 "${mpi[@]}" -n 3 "$hello"
  groups 2 "${pod[@]}" "${mpi[@]}" -n 2 "$hello"
  groups 2 "${pod[@]}" WORLD_SIZE=2 "${mpi[@]}" -n 2 "$hello"
  groups '3 3' "${ours[@]}" -n 2 sh -c 'TMPDIR=$(mktemp -d) exec "$@"' apart "${mpi[@]}" -n 3 "$hello"
  groups '3 3' "${mpi[@]}" -n 2 "${ours[@]}" -n 3 "$hello"
done
refused 'UNISONO_RANK=\$PMI_ID' "${mpich[@]}" -pmi-port -n 2 "$hello"
groups 1 "${prterun[@]}" -n 1 "$hello"
groups '3 3' "${prterun[@]}" -n 3 sh -c '$hello && $hello'
groups 2 "${pod[@]}" "${prterun[@]}" -n 2 "$hello"
groups '3 3' "${prterun[@]}" -n 2 "${ours[@]}" -n 3 "$hello"
groups 2 "${ours[@]}" -n 1 "${prterun[@]}" -n 2 "$hello"
groups 2 srun -n1 --mpi=pmix "${prterun[@]}" -n 2 "$hello"
own=(env UNISONO_SIZE=2 "UNISONO_STORE=file://$work/store")
groups 2 "${own[@]}" "${mpich[@]}" -pmi-port -n 2 sh -c 'UNISONO_RANK=$PMI_ID exec $hello'
groups 2 "${own[@]}" "${prterun[@]}" -n 2 sh -c 'UNISONO_RANK=$PMIX_RANK exec $hello'

# MPI_Init without a launcher
cat >singleton.cc <<'END'
#include <mpi.h>
#include <cstdlib>
int main() {
  MPI_Init(nullptr, nullptr);
  const int status = std::system("$hello");
  MPI_Finalize();
  return status != 0;
}
END
for compiler in mpicxx.openmpi "$3/mpicxx" mpicxx.mpich; do
  mpi_compile "$compiler" singleton.cc "$build" singleton
  groups 1 ./singleton
done

# MPI and unisono run, with Slurm
groups 3 "${batch[@]}" -N1 -n3 --wrap "${open_mpi[*]} -n 3 $hello"
groups 4 "${batch[@]}" -N2 -n4 --wrap "${open_mpi[*]} $hello"
groups 4 "${batch[@]}" -N2 -n4 --wrap "${open_mpi_5[*]} $hello"
groups '3 3' srun -N2 -n2 "${mpich[@]}" -hosts localhost -n 3 "$hello"
groups '3 3' srun -N2 -n2 "${ours[@]}" -n 3 "$hello"
groups 2 "${ours[@]}" -n 1 srun -N2 -n2 "$hello"
groups 2 "${mpich[@]}" -n 1 srun -N2 -n2 "$hello"

# torchrun
groups 4 srun -N2 -n2 sh -c 'exec "$@" --nnodes 2 --node-rank $SLURM_NODEID --nproc-per-node 2 --master-addr host1 $hello' \
  node "${torchrun[@]}"
groups 2 srun -N2 -n2 "${torchrun[@]}" --nnodes 2 --rdzv-backend c10d --rdzv-endpoint host1:29400 --rdzv-id a "$hello"
groups '2 2' "${ours[@]}" -n 2 "${torchrun[@]}" --standalone --nproc-per-node 2 "$hello"
groups '3 3' "${torchrun[@]}" --nproc-per-node 2 "${ours[@]}" -n 3 "$hello"
groups 2 "${torchrun[@]}" "${open_mpi[@]}" -n 2 "$hello"
groups 2 "${torchrun[@]}" srun -N2 -n2 "$hello"
groups 2 "${open_mpi[@]}" -n 1 "${torchrun[@]}" --nproc-per-node 2 "$hello"
