#!/usr/bin/env bash
# From the repository's root, with the environment active:
#   sbatch launch/slurm.sbatch scripts/train_digits.py --out runs/a
# The job goes back into the queue when it is preempted or near its time limit, and resumes from
# the last checkpoint. This file has been syntax-checked, but not run on a cluster.
#SBATCH --job-name=fsdp-ema
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
set -euo pipefail

# Slurm requeues after a preemption by itself, but not at the time limit.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

export NODES=$SLURM_JOB_NUM_NODES RANKS=$SLURM_GPUS_ON_NODE JOB=$SLURM_JOB_ID
export HEAD=$SLURMD_NODENAME:29400

# In the background, because bash runs no trap while it waits for a foreground command.
srun --kill-on-bad-exit bash launch/multi_node.sh "$@" &
wait $!
