#!/usr/bin/env bash
# One run for each seed of a job array, each trained and then tested:
#   sbatch --array 0-9 scripts/sweep.sbatch runs/protonet --preset omniglot-protonet --data.root /data
#   fewshot compare runs/protonet/seed*
#SBATCH --job-name=fewshot-sweep
#SBATCH --array=0-4
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
# Since SLURM 22.05, srun need not inherit the job's --cpus-per-task.
launch=(srun --kill-on-bad-exit=1 --cpus-per-task "$OMP_NUM_THREADS")
# A job that was given GPUs should fail, rather than crawl on the CPU, if torch cannot use them.
if ((${SLURM_GPUS_ON_NODE:-0})); then accelerator=gpu; else accelerator=cpu; fi
run="${1:?Give the folder of the sweep, then the options of fewshot fit.}/seed$SLURM_ARRAY_TASK_ID"
"${launch[@]}" fewshot fit --trainer.accelerator "$accelerator" --run_dir "$run" --seed_everything "$SLURM_ARRAY_TASK_ID" "${@:2}"
"${launch[@]}" fewshot test --trainer.accelerator "$accelerator" --run_dir "$run"
