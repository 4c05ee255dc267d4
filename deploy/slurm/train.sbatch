#!/usr/bin/env bash
# Trains on several nodes from data servers that are already running. A requeued job resumes, at
# any node count that divides the global batch.
#
# Each node's one task starts all its ranks, so it asks for four CPUs for each. Some releases of
# Slurm do not pass that on to srun.
#
#   export SERVERS=data-0:50051,data-1:50051 TOKENREEL_TOKEN_FILE=~/.tokenreel-token
#   sbatch deploy/slurm/train.sbatch corpus --out runs/first --seq-len 2048 --global-batch-size 256
#
#SBATCH --job-name=tokenreel
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-32}" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${RDZV_PORT:-29500}" \
    -m tokenreel train "$@" --server "${SERVERS:?set it to the data servers}"
