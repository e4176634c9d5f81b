#!/usr/bin/env bash
# One run on several nodes and GPUs. Arguments go to `fewshot fit`; sbatch's own options override these:
#   sbatch --nodes 4 scripts/train.sbatch --preset paper/omniglot-maml-5w1s --data.root /data --run_dir runs/maml
#SBATCH --job-name=fewshot
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# The warning must leave time to finish a step, a validation and a save.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
# Since SLURM 22.05, srun need not inherit the job's --cpus-per-task.
launch=(srun --kill-on-bad-exit=1 --cpus-per-task "$OMP_NUM_THREADS")
# A job that was given GPUs should fail, rather than crawl on the CPU, if torch cannot use them.
if ((${SLURM_GPUS_ON_NODE:-0})); then accelerator=gpu; else accelerator=cpu; fi
"${launch[@]}" fewshot fit --trainer.accelerator "$accelerator" \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" "$@"
