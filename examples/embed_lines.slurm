#!/usr/bin/env bash
# Runs embed_lines.py on eight GPUs, on any nodes, into one folder. It needs the `gpu`, `jobs` and `examples` extras.
# From this folder: sbatch embed_lines.slurm lines.txt embeddings
# A task that is pre-empted resumes where it was. So does one that ran out of time, when you submit it again.
#SBATCH --array=0-7
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
set -euo pipefail

# To run only some shards again, set SHARDS to the first run's count: the array is then smaller than that.
exec gpupool run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx "$1" --out "$2" \
    --preprocess embed_lines:prepare --postprocess embed_lines:finish \
    --pad input_ids=0 --pad attention_mask=0 --pad token_type_ids=0 \
    --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
