# shellcheck shell=bash
# Building and running MPI programs, with either Open MPI or MPICH, on this host alone.

# mpi_compile MPICXX SOURCE BUILD_FOLDER OUTPUT
mpi_compile() {
  local libraries mpi_libraries optimisation
  read -ra optimisation <<<"${CXXFLAGS:--O1}"
  libraries=$(realpath "$3/lib")
  mpi_libraries=$(dirname "$(command -v "$1")")/../lib
  OMPI_CXX=${CXX:-c++} MPICH_CXX=${CXX:-c++} "$1" -std=c++20 "${optimisation[@]}" -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX \
    -I "$(dirname "${BASH_SOURCE[0]}")/../../include" "$2" -o "$4" \
    -L "$libraries" -Wl,-rpath,"$libraries:$mpi_libraries" -lunisono -pthread
}

# mpi_run MPIEXEC ARGUMENTS...
# Open MPI 5's launcher cannot be told to listen on loopback only. So, where permitted, the job runs
# in a network namespace that has no other interface.
mpi_run() {
  local launcher=$1 flags=() isolate=()
  shift
  [[ $(mpi_name "$launcher") != MPICH* ]] || flags=(-localhost 127.0.0.1)
  if unshare --net ip link set lo up 2>/dev/null; then
    isolate=(unshare --net sh -c 'ip link set lo up && exec "$@"' isolated)
  fi
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo UCX_NET_DEVICES=lo FI_TCP_IFACE=lo \
    "${isolate[@]}" "$launcher" "${flags[@]}" "$@"
}

# mpi_name MPIEXEC
mpi_name() {
  awk '
    /^Intel/ { print "Intel MPI", $8; exit }
    /^HYDRA/ { hydra = 1 }
    hydra && /Version:/ { print "MPICH", $2; exit }
    /Open ?(MPI|RTE)\)/ { print "Open MPI", $NF; exit }' <<<"$("$1" --version)"
}
