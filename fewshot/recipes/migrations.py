"""Bringing a stored recipe up to date, so that a default can change without changing what a stored run means."""

from typing import Any

from fewshot.recipes.building import own_class

#: For each stored format, the arguments that it added to a class and its subclasses. Each has the value that gives
#: the behaviour of the releases before it, which need not be its default.
ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "MetaLearner": {"objective": None, "monitor": None, "keep_statistics": None},
        "MAML": {"adapted": None, "any_ways": False, "head_scale": 10.0},
        "ProtoNet": {"unit_length": False},
        "SimpleShot": {"dropout": 0.0},
        "Conv4": {"norm_epsilon": 1e-5, "dropout": 0.0, "round_up": False, "square_root": False},
        "EpisodicDataModule": {"sampling": "uniform", "query_imbalance": None},
        "FromDataset": {"objective": "classification", "inputs": None, "target": None, "levels": None},
        "ImageFolder": {"classes": None, "levels": None},
        "MiniImageNet": {"crop_shares": None},
        "Table": {"categories": None, "day_first": None, "sheet": None},
    },
    3: {
        "Table": {"ignore": None, "keep": None},
        "Text": {"prompt": None, "task": None},
        "FromDataset": {"task": None},
        "MixedEffects": {"knots": 0, "varying_noise": False, "shrinkage": 0.0},
        "Pretrained": {"head_std": 0.0},
        "ImplicitMAML": {"damped": False},
        "LaplacianShot": {"rectify": True},
        "FromGymnasium": {"max_environments": None, "repeatable": True},
    },
}

#: For a class and its subclasses, the arguments that have had another name, with the present one.
RENAMED = {"PolicyLearner": {"trace": "gae_lambda"}}


def renamed_arguments(class_path: object) -> dict[str, str]:
    cls = own_class(class_path)
    return {old: new for base in (cls.__mro__ if cls else ()) for old, new in RENAMED.get(base.__name__, {}).items()}


def added_arguments(class_path: object, after_format: int = 1) -> dict[str, Any]:
    """The arguments that one of this package's classes has gained since a format, with their earlier values."""
    cls = own_class(class_path)
    bases = [base.__name__ for base in cls.__mro__] if cls else []
    added: dict[str, Any] = {}
    for format, classes in ADDED.items():
        if format > after_format:
            for base in bases:
                added |= classes.get(base, {})
    return added


def is_earlier_value(argument: str, value: Any) -> bool:
    """Whether some class has gained this argument, and behaved as under this value before."""
    gained = (arguments for classes in ADDED.values() for arguments in classes.values())
    return any(argument in arguments and arguments[argument] == value for arguments in gained)


def migrated(stored: Any) -> Any:
    """Stored settings, in which every recipe has the earlier values of the arguments that are newer than it."""
    if not isinstance(stored, dict):
        return stored
    stored = {key: migrated(value) for key, value in stored.items()}
    if renamed := renamed_arguments(stored.get("class_path")):
        stored["init_args"] = {renamed.get(name, name): value for name, value in stored.get("init_args", {}).items()}
    if added := added_arguments(stored.get("class_path")):
        stored["init_args"] = added | stored.get("init_args", {})
    return stored
