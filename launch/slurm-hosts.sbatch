#!/bin/bash
# Several machines under Slurm. From the folder that holds launch/:
#
#     sbatch --nodes=4 launch/slurm-hosts.sbatch CONFIG.toml --run-dir runs/mine [more flags of hogwild-launch]
#
# At the time limit, or when preempted, torchrun passes Slurm's SIGTERM on, and the hosts write a
# checkpoint. The same line carries the run on.
#
#SBATCH --job-name=hogwild
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" launch/torchrun.sh "$SLURM_NNODES" \
    "$first:$((20000 + SLURM_JOB_ID % 10000))" --workers "$SLURM_CPUS_PER_TASK" "$@"
