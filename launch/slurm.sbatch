#!/usr/bin/env bash
# Run a script as a Slurm job. Submit it from the repository's root, with the environment active:
#   sbatch launch/slurm.sbatch scripts/train_digits.py --out runs/a
# When it is preempted or five minutes from its time limit, the job saves, goes back into the queue,
# and resumes. This file has been run with stand-ins for Slurm's commands, but not on a cluster.
# --mem=0 asks for all of each node's memory, which offload and background saves need.
# --signal sends USR1 to this shell alone, 300 seconds before the time limit.
#SBATCH --job-name=fsdp-ema
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail

# Slurm requeues a job by itself after a preemption, but not at the time limit. So on USR1, send the
# workers a SIGTERM, which makes them save and stop, and remember to requeue the job at the end.
out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On a preemption the workers get their own SIGTERM. This shell only has to outlive the workers.
trap : TERM

# The settings that multi_node.sh reads.
export NODES=$SLURM_JOB_NUM_NODES
export RANKS=$SLURM_GPUS_ON_NODE
export JOB=$SLURM_JOB_ID
export HEAD=$SLURMD_NODENAME:29400

# Start srun in the background, because bash runs no trap while it waits for a foreground command.
srun --kill-on-bad-exit bash launch/multi_node.sh "$@" &
srun_pid=$!

# A trap cuts `wait` short, so wait again until srun has really ended.
while true; do
    status=0
    wait $srun_pid || status=$?
    if ! kill -0 $srun_pid 2>/dev/null; then
        break
    fi
done

if [ -n "$out_of_time" ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
