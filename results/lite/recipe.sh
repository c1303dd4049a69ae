#!/usr/bin/env bash
# Makes the shipped weights from the data under $MQSMOT_DATA; the same command resumes.
#   results/lite/recipe.sh OUT [KEY=VALUE ...]      for example: runs/lite training.steps=10
set -euo pipefail
out=$1 && shift
here=$(dirname "$0") && bin=$here/../../.venv/bin

# Stage 1: the neck and the decoder, from random weights.
OMP_NUM_THREADS=1 "$bin/torchrun" --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    -m mqsmot train "$here/../splits.toml" --out "$out/stage-1" --preset lite --set training.validate_every=2000 "$@"

# Stage 2: the identity head, and the settings that did best on the validation scenes.
OMP_NUM_THREADS=1 "$bin/python" "$here/stage_2.py" "$out/stage-1" "$out"
