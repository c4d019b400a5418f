#!/bin/bash
# One machine under Slurm, for as many time limits and preemptions as the run takes:
#
#     sbatch launch/slurm.sbatch CONFIG.toml --run-dir runs/mine [more flags of hogwild-launch]
#
# Two minutes before the limit the launcher gets SIGUSR1 and writes a checkpoint, and the job requeues
# itself. Allow more than that if a checkpoint of your model takes longer to write.
#
#SBATCH --job-name=hogwild
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

hogwild-launch --workers "${SLURM_CPUS_PER_TASK:-8}" --resume "$@" &
launcher=$!
trap 'kill -USR1 $launcher' USR1
trap 'kill -TERM $launcher' TERM

# A trapped signal ends `wait` early, so wait until the launcher itself has gone.
while wait $launcher; status=$?; kill -0 $launcher 2>/dev/null; do :; done

if [ $status -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
