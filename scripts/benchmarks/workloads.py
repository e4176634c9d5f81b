"""The training workloads, as `fewshot fit` options. Peers read their settings from the same objects."""

from typing import NamedTuple


class Workload(NamedTuple):
    options: str
    peers: tuple[str, ...]
    steps_per_round: int


# The peers' batch norm is transductive, so the MAML rows ask for that too.
_MAML = "--model.optimizer adam --trainer.gradient_clip_val null"
_CONVOLUTIONAL = "--model.normalisation transductive --model.network.head_std null"
# The peers have a head of fixed size, and the papers' small network.
FIXED_HEAD = (
    "--model.any_ways false --model.network.strided true --data.train_ways 5 --data.augment false "
    "--model.weight_decay 0 --model.warmup 0"
)
_PLAIN = "--trainer.limit_val_batches", "0", "--trainer.precision", "32-true"
_WHOLE_MAP = "--model.network.window 1 --model.weight_decay 0 --trainer.max_steps 3000"
WORKLOADS = {
    "sinusoid-maml": Workload(
        f"{_MAML} --data.tasks_per_step 25 --data.train_queries 10 --model.inner_steps 1",
        ("learn2learn", "vmap"),
        100,
    ),
    "omniglot-maml": Workload(
        f"{_MAML} {_CONVOLUTIONAL} {FIXED_HEAD} --data.tasks_per_step 32 --data.train_shots 1 "
        "--data.train_queries 1 --model.inner_steps 1 --model.inner_lr 0.4",
        ("learn2learn", "vmap"),
        4,
    ),
    "mini-imagenet-maml": Workload(
        f"{_MAML} {_CONVOLUTIONAL} --data.tasks_per_step 4 --data.train_queries 15 --data.augment false "
        f"--model.inner_steps 5 --model.inner_lr 0.01 {_WHOLE_MAP} "
        "--model.network.filters 32 --data.train_ways 5 --data.train_shots 1",
        ("learn2learn", "vmap"),
        1,
    ),
    "omniglot-protonet": Workload(
        "--data.train_ways 60 --data.train_shots 1 --data.train_queries 5 --data.augment false "
        "--model.optimizer adam --model.network.round_up false",
        ("EasyFSL",),
        4,
    ),
    "mini-imagenet-protonet": Workload(
        "--data.train_ways 20 --data.train_shots 1 --data.train_queries 15 --data.augment false --model.optimizer adam "
        f"{_WHOLE_MAP} --model.network.filters 64 --model.temperature 32",
        ("EasyFSL",),
        1,
    ),
    "omniglot-reptile": Workload(
        f"{FIXED_HEAD} --model.normalisation support "
        "--data.tasks_per_step 5 --data.train_shots 10 --model.inner_steps 5 --model.inner_batch 10 "
        "--model.inner_optimizer adam --model.inner_lr 0.003 --model.optimizer sgd --model.lr 1",
        ("plain loop",),
        10,
    ),
}


def fit_options(name: str, root: str | None) -> list[str]:
    """The preset of that name, at its full length, with the workload's sizes and no validation."""
    data = ["--data.root", root] if root and name.startswith(("omniglot", "mini-imagenet")) else []
    sizes = WORKLOADS[name].options.split() if name in WORKLOADS else []
    return ["--preset", name, *data, *sizes, *_PLAIN]
