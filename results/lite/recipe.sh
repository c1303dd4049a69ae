#!/usr/bin/env bash
# Makes the shipped weights from the data under $MQSMOT_DATA; the same command resumes.
#   results/lite/recipe.sh OUT [KEY=VALUE ...]      for example: runs/lite training.steps=10
set -euo pipefail
out=$1 && shift
here=$(dirname "$0") && bin=$here/../../.venv/bin
export OMP_NUM_THREADS=1

train() {
    "$bin/torchrun" --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m mqsmot train "$here/../splits.toml" "$@"
}

# Stage 1: the neck and the decoder, from random weights.
train --out "$out/stage-1" --preset lite --set training.validate_every=2000 "$@"

# Stage 2: both again, on crowded clips and on the tracker's own false tracks.
train --out "$out/stage-2" --weights "$out/stage-1" --no-val --set \
    clips.passers_by=3 clips.cut_outs=cut-outs clips.obstacles=1 clips.tiled=0.7 training.ghosts=true \
    'clips.zoom=[0.6,1.5]' 'clips.still_zoom=[0.6,1.4]' 'model.names=[]' \
    training.steps=3000 training.learning_rate=8e-4 training.averaging=0.997 training.seed=1 \
    tracking.detect=0.5 tracking.keep=0.35 tracking.detection_nms=0.5 "$@"

# Stage 3: the identity head, and the settings that did best on the validation scenes.
"$bin/python" "$here/stage_3.py" "$out/stage-1" "$out/stage-2" "$out"
