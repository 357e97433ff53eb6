# shellcheck shell=bash
# Building and running MPI programs, with either Open MPI or MPICH, on this host alone.

# mpi_compile MPICXX SOURCE BUILD_FOLDER OUTPUT
mpi_compile() {
  local libraries
  libraries=$(realpath "$3/lib")
  OMPI_CXX=${CXX:-c++} MPICH_CXX=${CXX:-c++} "$1" -std=c++20 -O2 -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX \
    -I "$(dirname "${BASH_SOURCE[0]}")/../../include" "$2" -o "$4" \
    -L "$libraries" -Wl,-rpath,"$libraries" -lunisono -pthread
}

# mpi_run MPIEXEC ARGUMENTS...
mpi_run() {
  local launcher=$1 flags=()
  shift
  [[ $(mpi_name "$launcher") != MPICH* ]] || flags=(-localhost 127.0.0.1)
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    OMPI_MCA_rmaps_base_oversubscribe=${MPI_OVERSUBSCRIBE:-0} \
    OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo PRTE_MCA_oob_tcp_if_include=lo \
    UCX_NET_DEVICES=lo FI_TCP_IFACE=lo "$launcher" "${flags[@]}" "$@"
}

# mpi_name MPIEXEC
mpi_name() {
  "$1" --version | awk '
    /^HYDRA/ { hydra = 1 }
    hydra && /Version:/ { print "MPICH", $2; exit }
    /Open ?(MPI|RTE)\)/ { print "Open MPI", $NF; exit }'
}
