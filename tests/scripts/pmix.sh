#!/usr/bin/env bash
# connect() through PMIx, on two hosts of two ranks, alone and beside Open MPI.
#
#   pmix.sh BUILD_FOLDER [all [PREFIX_OF_OPEN_MPI_5]]
# shellcheck disable=SC2016
# shellcheck source=scripts/lib/hosts.sh
source "$(dirname "$0")/../../scripts/lib/hosts.sh"
isolate_hosts "$0" "$@" && has_hosts=true
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

${has_hosts:-false} || skip 'network namespaces cannot be made'
launcher=${3:+$3/bin/mpiexec}
command -v "${launcher:=mpiexec.openmpi}" >/dev/null || skip 'there is no Open MPI'

read -ra headers < <(PKG_CONFIG_PATH=${3:+$3/lib/pkgconfig} pkg-config --cflags-only-I pmix; echo)
expect 0 '' "${CXX:-c++}" -std=c++20 -fsyntax-only "${headers[@]}" -I"$source_folder/src" \
  "$source_folder/tests/store/pmix_abi_check.cc"

make_hosts 2
# Open MPI 5 tells the ranks their hosts by name.
printf '%s\n' '127.0.0.1 localhost' '10.0.0.1 host1' '10.0.0.2 host2' >hosts
mount --bind hosts /etc/hosts

export steps=$build/bin/unisono_steps OPEN_MPI_LIBRARY=${3:+$3/lib/}libmpi.so.40 TMPDIR=$work
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp
export OMPI_MCA_plm_rsh_agent=$hosts_agent PRTE_MCA_plm_ssh_agent=$hosts_agent OMPI_MCA_mpi_yield_when_idle=1
export PRTE_ALLOW_RUN_AS_ROOT=1 PRTE_ALLOW_RUN_AS_ROOT_CONFIRM=1

on_first_host() { "$hosts_agent" 10.0.0.1 "$(printf '%q ' timeout --kill-after 5 60 "$@")"; }
launch() { on_first_host "$launcher" -n 4 -H 10.0.0.1:2,10.0.0.2:2 --bind-to none "$@"; }

# sums COUNT COMMAND...: the job succeeds, and prints that many sums.
sums() {
  echo "${launcher##*/}: ${*:2}"
  expect 0 '' launch "${@:2}"
  [[ $(grep -c 'sum of 4 ranks: 10' <<<"$output") == "$1" ]] || fail "${*:2} did not print $1 sums: $output"
}

sums 3 "$steps" connect connect close connect _exit
sums 3 "$steps" init connect barrier connect finalize sum
# Open MPI 5 may hang in this order: see docs/connecting.md.
[[ -n ${3:-} ]] || sums 3 "$steps" load connect init barrier connect finalize sum
expect 1 'rank 3' launch sh -c '[ $PMIX_RANK != 3 ] || exec sleep 60; UNISONO_TIMEOUT=2s exec $steps connect'

# Variables that lead to no server, and a file that is no library in place of one that is missing.
stale=(env PMIX_NAMESPACE=a PMIX_RANK=0 'PMIX_SERVER_URI2=a.0;tcp4://127.0.0.1:1')
expect 1 'PMIx_Init failed.*UNISONO_STORE' on_first_host "${stale[@]}" "$steps" connect
expect 0 'PMIx +[^ ]*PMIx [0-9]' "$unisono" info
touch libpmix.so.2
expect 1 'PMIx is not installed .*Install libpmix2' "${stale[@]}" LD_LIBRARY_PATH="$work" "$steps" connect
expect 0 'PMIx is not installed' env LD_LIBRARY_PATH="$work" "$unisono" info

[[ ${2:-} == all ]] || exit 0

# The launcher's own libpmix is found first.
sums 1 env LD_LIBRARY_PATH="$work" "$steps" connect
sums 2 sh -c '$steps connect && $steps connect'
sums 1 sh -c '[ $PMIX_RANK != 0 ] || sleep 2; exec $steps connect'
sums 1 --map-by node "$steps" connect
sums 1 sh -c 'RANK=$((3 - PMIX_RANK)) WORLD_SIZE=4 $steps connect; exit'
sums 1 "$steps" load connect
sums 1 "$steps" init connect close barrier finalize _exit
sums 1 "$steps" init finalize connect _exit
expect 1 'rank 0' launch sh -c '[ $PMIX_RANK != 0 ] || exec sleep 60; UNISONO_TIMEOUT=2s exec $steps connect'
expect 0 '(sum of 3 ranks: 6.*){4}' launch "$unisono" run --no-bind -n 3 "$steps" connect
expect 0 '2 hosts, .*Wrong elements: 0 OK' launch "$unisono" bench -s 8 --time 1ms

# Rank 0 listens towards the other host, although its default route leads elsewhere.
ip -n host1 link add decoy up type veth peer name dead_end
ip -n host1 link set dead_end up
ip -n host1 address add 10.1.0.1/24 dev decoy
ip -n host1 route add default dev decoy
OMPI_MCA_oob_tcp_if_include=eth0 PRTE_MCA_oob_tcp_if_include=eth0 PRTE_MCA_prte_if_include=eth0 \
  sums 1 env UNISONO_TIMEOUT=20s "$steps" connect
ip -n host1 link delete decoy

# The ranks stop their launcher's daemons, and afterwards end them: Open MPI 4 may hang once resumed.
names_a_frozen_launcher() {
  rm -f frozen.*
  on_first_host "$launcher" "$@" --bind-to none sh -c \
    'kill -STOP $PPID; UNISONO_TIMEOUT=1s $steps connect 2>$TMPDIR/frozen.$PMIX_RANK; kill -KILL $PPID' &>/dev/null || true
  eventually grep -q 'PMIx server' frozen.0
}
names_a_frozen_launcher -n 2 -H 10.0.0.1,10.0.0.2

[[ -n ${3:-} ]] || exit 0
launcher=$3/bin/prterun
sums 3 "$steps" connect connect close connect _exit
sums 3 "$steps" init connect barrier connect finalize sum
sums 1 env UNISONO_STORE="file://$work/store" "$steps" connect
expect 0 '2 hosts, .*Wrong elements: 0 OK' launch "$unisono" bench -s 8 --time 1ms
names_a_frozen_launcher -n 1
