# shellcheck shell=bash
# A Slurm cluster on the hosts of hosts.sh. Its daemons are children of the calling script, which
# must run in a PID namespace of its own so that they end with it.

# start_slurm FOLDER HOSTS: Slurm's commands then work on any host. The nodes are host1, host2, ...
start_slurm() {
  local folder=$1 hosts=$2 host
  export SLURM_CONF=$folder/slurm.conf
  mkdir -p "$folder/state"
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=host1
SlurmUser=root
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmdSpoolDir=$folder/%n
TmpFS=$folder/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,bf_interval=1
MpiDefault=none
MailProg=/bin/true
NodeName=host[1-$hosts] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
  mungekey --create --keyfile "$folder/munge.key"
  munged --foreground --force --socket "$folder/munge.socket" --key-file "$folder/munge.key" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" &>"$folder/munged.log" &
  eventually test -S "$folder/munge.socket"
  on_host 1 slurmctld -D &>"$folder/slurmctld.log" &
  for ((host = 1; host <= hosts; host++)); do
    mkdir "$folder/host$host"
    on_host "$host" slurmd -D &>"$folder/slurmd$host.log" &
  done
  eventually slurm_has_idle_nodes "$hosts"
}

slurm_has_idle_nodes() {
  [[ $(on_host 1 sinfo --noheader --format '%D %t' 2>/dev/null) == "$1 idle" ]]
}

# on_host N COMMAND...: unlike `ip netns exec`, this keeps the mounts under /sys, where slurmd looks
# for the cgroups.
on_host() {
  # shellcheck disable=SC2016
  nsenter --net="/run/netns/host$1" unshare --uts sh -c 'hostname "$0" && exec "$@"' "host$1" "${@:2}"
}

# name_hosts FOLDER HOSTS: makes host1, host2, ... resolve, in this mount namespace only.
name_hosts() {
  local host
  echo '127.0.0.1 localhost' >"$1/hosts"
  for ((host = 1; host <= $2; host++)); do echo "10.0.0.$host host$host"; done >>"$1/hosts"
  mount --bind "$1/hosts" /etc/hosts
}
