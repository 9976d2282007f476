#!/usr/bin/env bash
# One machine. Workers that die are restarted, and resume from the last checkpoint.
#   RANKS=8 bash launch/one_node.sh scripts/train_digits.py --out runs/a
set -euo pipefail
# In torchrun's own store, restarted workers find the dead ones' addresses and can hang on them.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --standalone --nproc-per-node "${RANKS:-2}" --max-restarts "${RESTARTS:-3}" "$@"
