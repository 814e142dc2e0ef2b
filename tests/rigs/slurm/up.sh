#!/bin/bash
# usage: up.sh STATE_DIR [accounting]
# Starts a real SLURM of two nodes, each with 8 fake H100s. It needs root, and changes nothing outside STATE_DIR.
# Each node has its own host name, address and PID namespace, on a network with no route out.
# `STATE_DIR/on HOST COMMAND...` runs a command on login, n1 or n2; down.sh ends it all.
set -euo pipefail
state=$1 accounting=${2:-} nodes="n1 n2" login_address=10.77.0.254
mkdir -p "$state"/{state,log,dev,munge,enter}
export SLURM_CONF=$state/slurm.conf

record() { echo "$1 $2 $(cut -d' ' -f22 "/proc/$2/stat")" >>"$state/pids"; }
start() { setsid "${@:2}" >"$state/log/$1" 2>&1 </dev/null & record "$1" $!; }
await() {
  for _ in $(seq 600); do eval "$1" >/dev/null 2>&1 && return; sleep .1; done
  echo "timed out: $1" >&2; tail -n5 "$state"/log/* >&2; exit 1
}
on=$state/on
cat >"$on" <<END
#!/bin/sh
host=\$1; shift
SLURM_CONF=$SLURM_CONF exec nsenter \$(cat "$state/enter/\$host") env -C "\$PWD" "\$@"
END
chmod +x "$on"

printf '127.0.0.1 localhost\n%s login\n10.77.0.1 n1\n10.77.0.2 n2\n' $login_address >"$state/hosts"
echo "nameserver 127.0.0.1" >"$state/resolv.conf"  # A look-up then fails at once, and does not time out.
boot="mount --bind $state/hosts /etc/hosts && mount --bind $state/resolv.conf /etc/resolv.conf && ip link set lo up"
start host-login unshare --net --uts --mount sh -c "hostname login && $boot && touch $state/.login && exec sleep infinity"
await "[ -e $state/.login ]"
echo "-t $! -n -u -m" >"$state/enter/login"
"$on" login sh -c "ip link add br0 type bridge && ip addr add $login_address/24 dev br0 && ip link set br0 up"
for node in $nodes; do
  start "host-$node" unshare --net --uts --pid --fork --mount-proc --kill-child bash -c \
    "trap exit TERM; hostname $node && $boot && touch $state/.$node && while :; do sleep 3600 & wait; done"
  await "[ -e $state/.$node ]"
  init=$(pgrep -P $!)
  record "init-$node" "$init"
  echo "-t $init -n -u -m -p" >"$state/enter/$node"
  "$on" login sh -c "ip link add v$node type veth peer name eth0 netns $init && ip link set v$node master br0 up"
  "$on" "$node" sh -c "ip addr add 10.77.0.${node#n}/24 dev eth0 && ip link set eth0 up && ip route add default via $login_address"
done

# With regular files SLURM would leave CUDA_VISIBLE_DEVICES empty.
for gpu in $(seq 0 7); do ln -s /dev/null "$state/dev/nvidia$gpu"; done
echo "Name=gpu Type=h100 File=$state/dev/nvidia[0-7]" >"$state/gres.conf"
printf 'CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n' >"$state/cgroup.conf"
cat >"$SLURM_CONF" <<END
ClusterName=rig
SlurmctldHost=login($login_address)
SlurmctldPort=16817
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire.
AuthInfo=socket=$state/munge/socket,cred_expire=5
StateSaveLocation=$state/state
SlurmdSpoolDir=$state/spool-%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=5
MaxArraySize=4
MinJobAge=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=64 Sockets=2 CoresPerSocket=32 ThreadsPerCore=1 RealMemory=1000000 Gres=gpu:h100:8
NodeName=n1 NodeAddr=10.77.0.1
NodeName=n2 NodeAddr=10.77.0.2
PartitionName=gpu Nodes=ALL Default=YES MaxTime=INFINITE PriorityTier=1
PartitionName=urgent Nodes=ALL MaxTime=INFINITE PriorityTier=10 PreemptMode=OFF
END

(umask 077; head -c 1024 /dev/urandom >"$state/munge/key")
start munged munged --foreground --force --key-file="$state/munge/key" --socket="$state/munge/socket" \
  --pid-file="$state/munge/pid" --seed-file="$state/munge/seed"
await "[ -S $state/munge/socket ]"

if [ "$accounting" ]; then
  database="--no-defaults --user=root --datadir=$state/db --innodb-log-file-size=16M"
  password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' ')
  mariadb-install-db $database --skip-test-db >"$state/log/database" 2>&1
  start mariadb "$on" login mariadbd $database --socket="$state/db.socket" --bind-address=127.0.0.1
  await "mariadb-admin --no-defaults -S $state/db.socket ping"
  mariadb --no-defaults -S "$state/db.socket" \
    <<<"create user slurm@'127.0.0.1' identified by '$password'; grant all on slurm_acct_db.* to slurm@'127.0.0.1'"
  (umask 077; cat >"$state/slurmdbd.conf") <<END
AuthType=auth/munge
AuthInfo=socket=$state/munge/socket
DbdHost=localhost
SlurmUser=root
PidFile=$state/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=slurm
StoragePass=$password
END
  cat >>"$SLURM_CONF" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=$login_address
AccountingStoragePass=$state/munge/socket
AccountingStorageEnforce=limits
END
  start slurmdbd "$on" login slurmdbd -D
  await "$on login sacctmgr -n list cluster"
fi

start slurmctld "$on" login slurmctld -D -c -i
await "$on login ss -Hltn sport = :16817 | grep -q ."
for node in $nodes; do start "slurmd-$node" "$on" "$node" slurmd -D -N "$node"; done
await "[ \$($on login sinfo -h -N -p gpu -t idle -o %t | grep -cx idle) = 2 ]"
