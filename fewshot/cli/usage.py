"""One screen of the options that people change, with their values under a preset or a run."""

from collections.abc import Mapping
from typing import Any

from fewshot.recipes.building import flatten, with_defaults

_EPISODES = {
    "data.root": "where the data is",
    "data.label": "a table's column of classes",
    "data.text": "a table's column of texts",
    "data.rollouts": "episodes to learn from, in reinforcement learning",
    "data.task": "a table's column that names each row's group",
    "data.target": "a table's column to predict, in regression",
    "data.ways": 'classes in an episode, or a range such as "[5,20]"',
    "data.shots": "support examples of each class, or a range",
    "data.queries": "queries of each class",
}
_ADAPTING = {
    "model.inner_steps": "adaptation steps",
    "model.inner_lr": "their size",
    "model.adapted": 'which weights they change, such as "[head.*]"',
    "model.normalisation": "batch norm's statistics: support, running or transductive",
}
_RUNNING = {
    "trainer.accelerator": "cpu or gpu",
    "trainer.devices": "how many processes",
    "trainer.precision": "bf16-mixed, 32-true or 64-true",
    "model.tasks_per_chunk": "tasks that run together; lower it to save memory",
}
FIT = {
    "preset": "settings to start from; `fewshot presets` lists them",
    "run_dir": "the run's folder; alone, it resumes that run",
    "jobs": "how many runs of a sweep go at once; by default, one for each GPU or core",
    "overwrite": "start anew in a folder that holds a run with other settings",
    "config": "a YAML file of options",
    "init_from": "a run, checkpoint or state dict for the network to start from",
    "pretrain": "a preset to fit first, or to reuse, for the network to start from",
    "seed_everything": "fixes the first weights and the training episodes",
    **_EPISODES,
    "data.size": "the side that images are resized to",
    "data.tasks_per_step": "the meta-batch",
    "model": "the method's class",
    "model.network": "the network's class or factory function",
    **_ADAPTING,
    "model.lr": "the outer learning rate",
    "trainer.max_steps": "the run's length",
    "trainer.val_check_interval": "steps between validations",
    **_RUNNING,
}
EVALUATE = {
    "run_dir": "the run's folder, or a sweep's",
    "jobs": "how many runs of a sweep are scored at once",
    "checkpoint": "best or last",
    "output": "a .json file to write the result to as well",
    "overwrite": "replace files that have been edited, or that no command wrote",
    "trust": "a module whose classes the run may build",
    "model": "another method's class, such as fewshot.TIM, on the run's network",
    "data": "another DataModule's class, for a cross-domain test",
    **_EPISODES,
    "data.query_imbalance": "uneven classes among the queries; 2 is usual",
    "data.val_episodes": "episodes in `validate`",
    "data.test_episodes": "episodes in `test`",
    **_ADAPTING,
    **_RUNNING,
}


def usage(command: str, description: str | None, options: Mapping[str, str], base: dict[str, Any]) -> str:
    """With a `base`, only the options that its classes have."""
    values = flatten(with_defaults(base))
    if base:
        options = {k: text for k, text in options.items() if k in values or not k.startswith(("model.", "data."))}
    heads = {name: f"--{name} {'' if values.get(name) is None else values[name]}" for name in options}
    width = max(map(len, heads.values()))
    lines = "".join(f"  {heads[name]:<{width}}  {text}\n" for name, text in options.items())
    return (
        f"usage: fewshot {command} [options]\n\n{description}\n\n{lines}\n"
        "--print_config lists every setting, --model.help CLASS and --data.help CLASS explain a\n"
        "class's options, and --help_all shows Lightning's."
    )
