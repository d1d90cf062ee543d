#!/bin/bash
# Slurm, with one launcher on each host: `sbatch slurm.sh ddp.py`.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
set -euo pipefail

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun dynamiccl run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_HOST:-1}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_host:${MASTER_PORT:-29400}" \
    "$@"
