#!/usr/bin/env bash
# Run a script on several machines. Give this same command on every machine. All machines must see
# the same output folder or bucket.
#   NODES=2 RANKS=8 HEAD=node0:29400 bash launch/multi_node.sh scripts/train_digits.py --out runs/a
set -euo pipefail

# Keep the workers from sharing torchrun's own store. There, restarted workers would find the
# addresses of the dead workers, and could hang on those addresses.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# The seconds that workers get to save after a SIGTERM. torch 2.11 and older always give 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE:-240}

exec torchrun \
    --nnodes "${NODES:?Set NODES to the number of machines}" \
    --nproc-per-node "${RANKS:?Set RANKS to the number of ranks on each machine}" \
    --rdzv-backend c10d \
    --rdzv-endpoint "${HEAD:?Set HEAD to host:port of one of the machines}" \
    --rdzv-id "${JOB:-fsdp-ema}" \
    --max-restarts "${RESTARTS:-3}" \
    "$@"
