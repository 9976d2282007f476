#!/usr/bin/env bash
# From the repository's root, with the environment active:
#   sbatch launch/slurm.sbatch scripts/train_digits.py --out runs/a
# When it is preempted or five minutes from its time limit, the job saves, goes back into the queue,
# and resumes. This file has been run with stand-ins for Slurm's commands, but not on a cluster.
# --mem=0 asks for all of each node's memory, which offload and background saves need.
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

# Slurm requeues after a preemption by itself, but not at the time limit. This signals the workers.
out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On a preemption the workers get their own SIGTERM. This shell only has to outlive them.
trap : TERM

export NODES=$SLURM_JOB_NUM_NODES RANKS=$SLURM_GPUS_ON_NODE JOB=$SLURM_JOB_ID
export HEAD=$SLURMD_NODENAME:29400

# In the background, because bash runs no trap while it waits for a foreground command.
srun --kill-on-bad-exit bash launch/multi_node.sh "$@" &
step=$!
while :; do
    wait $step && status=0 || status=$?
    kill -0 $step 2>/dev/null || break  # else a trap has cut the wait short
done
[ -z "$out_of_time" ] || exec scontrol requeue "$SLURM_JOB_ID"
exit $status
