#!/usr/bin/env bash
# Start a one-machine SLURM on loopback, pre-empt the shipped job twice, and compare it with an undisturbed one.
# Run it as root on a disposable Debian machine, with `fewshot` on PATH: it installs system packages.
set -euo pipefail
scripts="$(cd "$(dirname "$0")" && pwd)"
if ! command -v slurmctld >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq slurmctld slurmd slurm-client munge >/dev/null
fi
work="$(mktemp -d)"
chmod 755 "$work"
cd "$work"
mkdir state spool
install -d -o munge -m 755 munge
install -o munge -m 600 <(head -c 128 /dev/urandom) munge/key
host="$(hostname -s)"
export SLURM_CONF="$work/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$work/munge/socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
GresTypes=gpu
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
NodeName=$host NodeAddr=127.0.0.1 CPUs=2
PartitionName=p Nodes=ALL Default=YES State=UP
CONF

daemons=()
trap 'scancel --partition p; sleep 2; kill "${daemons[@]}"' EXIT
setpriv --reuid munge --regid munge --clear-groups munged --foreground --force --key-file "$work/munge/key" \
    --socket "$work/munge/socket" --pid-file "$work/munge/pid" --seed-file "$work/munge/seed" 2>munged.log &
daemons+=($!)
sleep 1
slurmctld -D >slurmctld.log 2>&1 &
daemons+=($!)
slurmd -D >slurmd.log 2>&1 &
daemons+=($!)

await() {
    for _ in $(seq 600); do
        eval "$1" 2>/dev/null && return
        sleep 0.5
    done
    echo "Timed out on: $1 (logs are in $work)" >&2
    exit 1
}
small=(--nodes 1 --gres none --cpus-per-task 1 --parsable)
submit() {
    sbatch "${small[@]}" --ntasks-per-node 2 --output "$1.log" "$scripts/train.sbatch" --run_dir "$1" \
        --preset sinusoid-reptile --model.inner_optimizer adam --data.tasks_per_step 5 \
        --trainer.max_steps 400 --trainer.val_check_interval 50 --model.eval_inner_steps 3 --data.val_episodes 7
}
in_state() { scontrol show job "$1" | grep -q "JobState=$2"; }
restart() {
    await "in_state $1 PENDING"
    scontrol update job="$1" StartTime=now
}

export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo
await 'sinfo --noheader | grep -q idle'
job="$(submit whole)"
await "in_state $job COMPLETED"

job="$(submit cut)"
await '[[ -e cut/checkpoints/best.ckpt ]]'
echo "Sending the warning signal, on which the job requeues itself."
scancel --signal USR1 "$job"
restart "$job"
touch mark
await '[[ cut/checkpoints/last.ckpt -nt mark ]]'
echo "Pre-empting it as the scheduler does, with SIGTERM and a requeue."
scontrol requeue "$job"
restart "$job"
await "in_state $job COMPLETED"
grep -ao 'Stopped and saved at step [0-9]*' cut.log
[[ "$(grep -ac 'Stopped and saved' cut.log)" == 2 ]]
python "$scripts/same_weights.py" whole cut

echo "Running a sweep of two seeds."
sbatch "${small[@]}" --array 0-1 --wait "$scripts/sweep.sbatch" sweep --preset sinusoid-maml --trainer.max_steps 20
fewshot compare sweep/seed*
