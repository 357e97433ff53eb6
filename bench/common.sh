# shellcheck shell=bash
# What bench/all, bench/race and bench/hosts share. Source it from the repository's root.
source scripts/lib/packages.sh
source scripts/lib/mpi.sh
source scripts/lib/python.sh

build=${UNISONO_BUILD:-build/dev}
quick=() # or (--quick), which is passed on to the races

# UCX would print its warnings among the results.
export UCX_LOG_FILE=stderr

# require_build TARGET...: from the dev preset, which has the benchmarks, unless UNISONO_BUILD names a finished build.
require_build() {
  [[ -z ${UNISONO_BUILD:-} ]] || return 0
  require_packages "${build_packages[@]}" "${test_packages[@]}"
  cmake --preset dev >/dev/null
  cmake --build --preset dev --target "$@" --parallel "$(nproc)" >&2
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
  ((ranks <= $(nproc))) || start=(--oversubscribe "$build/race-$mpi")
  mpi_run "${launchers[$mpi]}" -n "$ranks" "${start[@]}" "${quick[@]}" "$@" | record "$table" "$name"
}

# race_every_mpi TABLE RANKS ARGUMENTS...
# If ranks must share cores, only Open MPI takes part: the others never yield while they wait.
race_every_mpi() {
  local mpi
  for mpi in "${!launchers[@]}"; do
    if [[ $mpi == openmpi ]] || (($2 <= $(nproc))); then race "$1" "$mpi" "${@:2}"; fi
  done
}

collective_rows=(ordinary all-gather reduce-scatter all-to-all skewed broadcast)
patterns=(ordinary all-gather reduce-scatter all-to-all broadcast fixed-broadcast reduce gather scatter ping-pong exchange halo async)

# random_sizes COUNT: one from each of that many equal parts of the range, on a logarithmic scale.
random_sizes() {
  awk -v parts="$1" -v seed="$RANDOM" 'BEGIN {
    srand(seed)
    for (part = 0; part < parts; ++part) print 8 * int(2 ^ (23 * (part + rand()) / parts))
  }'
}

# The races on one host that docs/performance.md shows.
race_for_the_page() {
  local ranks sweep=(100 3000)
  ((${#quick[@]} > 0)) || mapfile -t sweep < <(random_sizes 8)
  race_every_mpi 'against MPI' 2 "${patterns[@]}"
  race_every_mpi 'other ways' 2 symmetric threads symmetric-in-place threads-in-place skewed overlap own-op bare-loop
  race 'against our own f32' mpich 2 bf16 f16 unaligned odd-count in-place skewed-or-even async-or-blocking halo-or-group
  race_every_mpi sweep 2 "${patterns[@]}" "${sweep[@]}"
  for ranks in 4 8; do race "$ranks ranks" openmpi "$ranks" "${collective_rows[@]}" 8 16384 4194304; done
}
