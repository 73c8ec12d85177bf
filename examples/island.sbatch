#!/usr/bin/env bash
# One Slurm job is one island. Submit it at each site, with the script and its arguments:
#
#   export ZEROBAND_COORDINATOR=a.example.org:29700 ZEROBAND_TOKEN_FILE=~/zeroband.token
#   sbatch examples/island.sbatch train.py --output_dir 'runs/{island}'
#
# Flags of sbatch, such as --nodes 4, overrule the lines below.
#SBATCH --job-name zeroband
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
# Without this, all of a node's ranks may share one core.
#SBATCH --cpus-per-task 64
#SBATCH --requeue
#SBATCH --open-mode append
set -euo pipefail

: "${ZEROBAND_COORDINATOR:?export the address of the run}"
: "${ZEROBAND_TOKEN_FILE:?export the path of the token, which every node must be able to read}"
# A job keeps its id when it is requeued, and two jobs on one cluster have different ones.
export ZEROBAND_ISLAND=${ZEROBAND_ISLAND:-$SLURM_CLUSTER_NAME-$SLURM_JOB_ID}
export ZEROBAND_REPLACE=1

# This script runs on the job's first node. Jobs that share that node get different ports.
rendezvous=$(hostname):$((20000 + SLURM_JOB_ID % 9000))
# Since Slurm 22.05, srun may not inherit --cpus-per-task.
exec srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "$rendezvous" --rdzv-id "$SLURM_JOB_ID" \
  "${@//\{island\}/$ZEROBAND_ISLAND}"
