# shellcheck shell=bash
# Network namespaces on a bridge, as hosts. Host N, from 1, has the address 10.0.0.N.

hosts_agent=$(realpath "$(dirname "${BASH_SOURCE[0]}")/enter-host")

# Runs the calling script again in its own mount namespace, so that the hosts' names are private and
# vanish when the script ends. Fails without the permission to do so. Options for unshare may
# come before the script.
isolate_hosts() {
  if [[ -z ${HOSTS_ARE_ISOLATED:-} ]]; then
    unshare --mount --net true 2>/dev/null || return 1
    HOSTS_ARE_ISOLATED=1 exec unshare --mount --net "$@"
  fi
  mkdir -p /run/netns
  mount -t tmpfs none /run/netns
  ip link add name switch up type bridge
}

# make_hosts COUNT
make_hosts() {
  local host
  for ((host = 1; host <= $1; host++)); do
    ip netns add "host$host"
    ip link add "port$host" up master switch type veth peer name eth0 netns "host$host"
    start_host "$host"
  done
  sleep 1 # until the kernel has seen the links come up
}

# start_host NUMBER: for a host that has its interface.
start_host() {
  ip -n "host$1" address add "10.0.0.$1/24" dev eth0
  ip -n "host$1" link set lo up
  ip -n "host$1" link set eth0 up
}

remove_hosts() {
  local port
  for port in $(ip -brief link show master switch | cut -d@ -f1); do ip link delete "$port"; done
  ip -all netns delete
}

# run_on_hosts UNISONO HOSTS RANKS_EACH COMMAND...
run_on_hosts() {
  local unisono=$1 hosts=$2 each=$3 host status=0 launchers=()
  shift 3
  for ((host = 1; host <= hosts; host++)); do
    UNISONO_TOKEN=$$ ip netns exec "host$host" "$unisono" run -n "$each" --no-bind --timeout 2min \
      --nnodes "$hosts" --node-rank $((host - 1)) --store 10.0.0.1:29500 "$@" &
    launchers+=($!)
  done
  for host in "${launchers[@]}"; do wait "$host" || status=$?; done
  return "$status"
}

# open_mpi_on_two_hosts MPIEXEC ARGUMENTS...: a rank on each, over TCP, with a core each.
open_mpi_on_two_hosts() {
  local launcher=$1 agent=$hosts_agent
  shift
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    OMPI_MCA_plm_rsh_agent=$agent PRTE_MCA_plm_ssh_agent=$agent OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp \
    "$agent" 10.0.0.1 "$(printf '%q ' "$launcher" -n 2 --host 10.0.0.1,10.0.0.2 --bind-to none "$@")"
}
