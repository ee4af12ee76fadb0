#!/usr/bin/env bash
# usage: sbatch [sbatch's options] launch/slurm/mpirun.sbatch PROGRAM [ARGUMENT...]
# Runs a rank for each task through mpirun, and requeues the job when it has saved and stopped.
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

# mpirun starts one task on each other node, a daemon, whose CPUs and GPUs all ranks there share.
# shellcheck source=launch/slurm/step.sh
source "$root/launch/slurm/step.sh"
share_gpus 1
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK

# The SIGTERM that announces pre-emption would end those daemons, and with them the ranks.
if env --block-signal=TERM true 2>/dev/null; then
  export OMPI_MCA_orte_launch_agent=${OMPI_MCA_orte_launch_agent:-env --block-signal=TERM orted}
  export PRTE_MCA_prte_launch_agent=${PRTE_MCA_prte_launch_agent:-env --block-signal=TERM prted} # Open MPI 5
fi
# It goes only to steps, and on one node mpirun starts none. This one stands in.
if ((SLURM_JOB_NUM_NODES == 1)); then
  (srun --overlap --ntasks=1 --mpi=none sleep infinity || (($? != 128 + 15)) || kill -USR1 $$) &>/dev/null &
fi
# mpirun takes the hosts and their ranks from Slurm.
exec "$root/launch/slurm/job" "$root/launch/mpirun" ${SLURM_NTASKS:+-n "$SLURM_NTASKS"} -- "$@"
