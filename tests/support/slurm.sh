#!/usr/bin/env bash
# Runs a one-node Slurm (Debian's slurm-wlm and munge) on loopback, until it is stopped.
#   tests/slurm.sh FOLDER PORT      then, elsewhere: export SLURM_CONF=FOLDER/slurm.conf
set -euo pipefail
folder=$1 port=$2
PATH=$PATH:/usr/sbin

# Slurm listens on the address of the host's name, so that must be loopback. Changing the name needs root.
if ! getent ahostsv4 "$(hostname)" | head -1 | grep -q '^127\.0\.0\.1 '; then
  exec unshare --uts bash -c 'hostname localhost && exec bash "$@"' - "$0" "$@"
fi

mkdir -p "$folder/state" "$folder/spool"
cat >"$folder/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=socket=$folder/munge.socket,cred_expire=5
KillWait=1
MpiDefault=none
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
export SLURM_CONF=$folder/slurm.conf

trap 'kill $(jobs -p); wait' EXIT
mungekey --create --force --keyfile "$folder/munge.key"
munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
  --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" &
until [ -S "$folder/munge.socket" ]; do sleep 0.1; done
slurmctld -D &
slurmd -D -N localhost &
wait -n
