#!/usr/bin/env bash
# Train on 2 ranks, stop, finish on 3, and sample from the export in a plain process.
#   bash scripts/demo.sh OUT [STEPS]
set -euo pipefail
out=${1:?Give an output folder, such as runs/demo}
steps=${2:-3200}
here=$(dirname "$0")
export OMP_NUM_THREADS=1

# train RANKS [OPTION...]
train() {
    torchrun --standalone --nproc-per-node "$1" "$here/train_digits.py" \
        --out "$out" --steps "$steps" --posthoc "${@:2}"
}

# Save the model and its average after three quarters of the steps, and stop.
train 2 --stop-at $((steps * 3 / 4))
# Resume from that checkpoint at another world size, finish, and export the average.
train 3
# Compare samples from the live weights with samples from the export.
python "$here/sample_digits.py" "$out"
