#!/usr/bin/env bash
# Run a script on one machine. Workers that die are restarted, and resume from the last checkpoint.
#   RANKS=8 bash launch/one_node.sh scripts/train_digits.py --out runs/a
set -euo pipefail

# Keep the workers from sharing torchrun's own store. There, restarted workers would find the
# addresses of the dead workers, and could hang on those addresses.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# The seconds that workers get to save after a SIGTERM. torch 2.11 and older always give 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE:-240}

exec torchrun --standalone --nproc-per-node "${RANKS:-2}" --max-restarts "${RESTARTS:-3}" "$@"
