# shellcheck shell=bash
# What bench/all, bench/race and bench/hosts share. Source it from the repository's root.
source scripts/lib/packages.sh
source scripts/lib/mpi.sh
source scripts/lib/python.sh

build=${UNISONO_BUILD:-build/release}
quick=() # or (--quick), which is passed on to the races

# UCX would print its warnings among the results.
export UCX_LOG_FILE=stderr

# require_build TARGET: the release preset, unless UNISONO_BUILD names a finished build.
require_build() {
  [[ -z ${UNISONO_BUILD:-} ]] || return 0
  require_packages "${build_packages[@]}"
  cmake --preset release >/dev/null
  cmake --build --preset release --target "$1" --parallel "$(nproc)" >&2
}

# Fills `launchers` with each MPI's mpiexec, and builds bench/race.cc for each.
require_mpis() {
  local package prefix mpi
  declare -gA launchers=([openmpi]=mpiexec.openmpi [mpich]=mpiexec.mpich)
  if command -v micromamba >/dev/null; then
    for package in 'openmpi=5' 'mpich=5' impi_rt; do
      prefix=$PWD/build/mpi/${package%=*}
      [[ $package != impi_rt || $(uname -m) == x86_64 ]] || continue
      [[ -x $prefix/bin/mpiexec ]] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$package" >&2
      launchers[${package%=*}]=$prefix/bin/mpiexec
    done
  else
    require_packages "${mpi_packages[@]}"
  fi
  for mpi in openmpi mpich; do
    CXXFLAGS='-O3 -march=native' mpi_compile "${launchers[$mpi]/mpiexec/mpicxx}" bench/race.cc "$build" "$build/race-$mpi"
  done
}

# record TABLE LABEL: turns each line of its input into a record for bench/report.py.
record() {
  awk -v prefix="$1;$2;" '{ print prefix $0 }'
}

# race TABLE MPI RANKS ARGUMENTS...: runs bench/race.cc on this host, and prints records.
race() {
  local table=$1 mpi=$2 ranks=$3 name start=(--bind-to core "$build/race-$2")
  shift 3
  name=$(mpi_name "${launchers[$mpi]}")
  echo "Racing $name: $table" >&2
  # Intel's has MPICH's binary interface, and no headers of its own.
  [[ $mpi != impi_rt ]] ||
    start=(-genv I_MPI_FABRICS shm -genv LD_PRELOAD "$PWD/build/mpi/impi_rt/lib/libmpi.so.12" "$build/race-mpich")
  ((ranks == 2)) || start=(--oversubscribe "$build/race-$mpi")
  mpi_run "${launchers[$mpi]}" -n "$ranks" "${start[@]}" "${quick[@]}" "$@" | record "$table" "$name"
}

# race_every_mpi TABLE ARGUMENTS...: on 2 ranks.
race_every_mpi() {
  local mpi
  for mpi in "${!launchers[@]}"; do race "$1" "$mpi" 2 "${@:2}"; done
}

main_rows=(ordinary symmetric threads bare-loop all-gather reduce-scatter all-to-all broadcast)

# The races on one host that docs/performance.md shows.
race_on_fresh_data() {
  local bytes largest=$((64 << 20)) powers=()
  ((${#quick[@]} == 0)) || largest=64
  for ((bytes = 8; bytes <= largest; bytes *= 2)); do powers+=("$bytes"); done
  race_every_mpi 'with fresh inputs' --fresh "${main_rows[@]}"
  race 'against our own f32' mpich 2 --fresh bf16 f16 unaligned odd-count in-place
  race sweep mpich 2 --fresh ordinary symmetric "${powers[@]}"
  race '4 ranks' openmpi 4 --fresh ordinary 8
  race '8 ranks' openmpi 8 --fresh ordinary 8
}
