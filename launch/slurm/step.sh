# shellcheck shell=bash
# Sourced by the batch scripts: what a step of srun takes from the job.

# Slurm binds a task to the GPUs that were asked for it, and may hide the others by a control group.
# NCCL then cannot reach them. So the step asks for the same GPUs by node, and each rank picks its own.
# (With --gpu-bind=none, Slurm 22.05 no longer tells the tasks which GPUs are the job's.)
# share_gpus SKIPPED: the step leaves out this many of the first nodes, 0 or 1.
share_gpus() {
  local each=0 kind kinds
  IFS=, read -ra kinds <<<"${SLURM_GPUS_PER_TASK:-}"
  for kind in "${kinds[@]}"; do each=$((each + ${kind##*:})); done
  if ((each == 0)) && [[ ${SLURM_TRES_PER_TASK:-} =~ gres/gpu(:[^,=]+)?[:=]([0-9]+) ]]; then each=${BASH_REMATCH[2]}; fi
  if [[ ${SLURM_NTASKS_PER_GPU:-} == 1 && -v SLURM_NTASKS ]]; then each=1; fi
  unset SLURM_GPU_BIND SLURM_TRES_BIND SLURM_TRES_PER_TASK
  ((each > 0)) || return 0

  unset SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES SLURM_GPUS SLURM_GPUS_PER_NODE
  local on_first=${SLURM_TASKS_PER_NODE%%[(,]*} # of a list such as 8(x3),4
  if [[ $SLURM_TASKS_PER_NODE == *,* ]]; then
    export SLURM_GPUS=$((each * (SLURM_NTASKS - $1 * on_first)))
  else
    export SLURM_GPUS_PER_NODE=$((each * on_first))
  fi
}
