#!/usr/bin/env bash
# usage: sbatch [sbatch's options] launch/slurm/srun.sbatch PROGRAM [ARGUMENT...]
# Runs a rank for each task through srun, and requeues the job when it has saved and stopped.
# Submit it from the checkout, or set TANDEM_ROOT to that.
#SBATCH --job-name=tandem
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail
root=${TANDEM_ROOT:-$SLURM_SUBMIT_DIR}
if [[ ! -x $root/launch/slurm/job ]]; then
  echo "tandem: '$root' is no checkout of Tandem; submit from there, or set TANDEM_ROOT" >&2
  exit 2
fi

# shellcheck source=launch/slurm/step.sh
source "$root/launch/slurm/step.sh"
share_gpus 0
# Some versions of srun do not take this from sbatch, and they differ in the variable that they read.
cpus=${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}
exec "$root/launch/slurm/job" srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit ${cpus:+"$cpus"} -- "$@"
