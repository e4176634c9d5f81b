#!/usr/bin/env bash
# Train and test on two torchrun nodes on loopback, and compare with one process. Needs `fewshot` on PATH.
set -euo pipefail
scripts="$(cd "$(dirname "$0")" && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo

on_two_nodes() {
    local launch=(torchrun --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port "${PORT:-29517}")
    "${launch[@]}" --node-rank 1 -m fewshot "$@" --trainer.num_nodes 2 &
    "${launch[@]}" --node-rank 0 -m fewshot "$@" --trainer.num_nodes 2
    wait $!
}
fit=(fit --preset sinusoid-maml --trainer.max_steps 200 --trainer.precision 64-true --data.tasks_per_step 5)
on_two_nodes "${fit[@]}" --run_dir two
fewshot "${fit[@]}" --run_dir one
python "$scripts/same_weights.py" one two --tolerance 1e-9
diff <(on_two_nodes test --run_dir two | grep '^loss') <(fewshot test --run_dir one | grep '^loss' | tee /dev/stderr)
echo "The test scores agree."
