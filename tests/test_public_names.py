"""Every public name is documented, and its example runs."""

import doctest
import inspect
import re

import gymnasium
import lightning
import pytest
import torch

import datamodules
import fewshot

pytestmark = pytest.mark.filterwarnings("ignore")
ALIASES = "Predictor", "Split"
PUBLIC = [(package, name) for package in (fewshot, datamodules) for name in package.__all__ if name not in ALIASES]


@pytest.mark.parametrize(("package", "name"), PUBLIC, ids=[f"{package.__name__}.{name}" for package, name in PUBLIC])
def test_it_describes_each_argument_and_has_an_example_that_runs(package, name):
    value, modules = getattr(package, name), (fewshot, datamodules, torch, lightning, gymnasium)
    [example] = doctest.DocTestFinder(recurse=False).find(value, globs={x.__name__: x for x in modules})
    assert example.examples and not doctest.DocTestRunner().run(example).failed
    if inspect.isclass(value):
        own = {key: x for key, x in vars(value).items() if inspect.isfunction(x) or isinstance(x, property)}
        new = [key for key in own if key[0] != "_" and not any(hasattr(base, key) for base in value.__mro__[1:])]
        assert not [key for key in new if not own[key].__doc__]
    if name not in ("InputError", "Backbone", "InnerOptimiser"):
        # A base class may describe an argument, and `Classifier` those that `Regressor` shares.
        owners = [*getattr(value, "__mro__", [value]), *[fewshot.Classifier] * (name == "Regressor")]
        described = re.findall(r"^\s+(\w+):", "\n".join(owner.__doc__ or "" for owner in owners), re.MULTILINE)
        arguments = (
            x for x in inspect.signature(value).parameters.values() if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
        )
        assert {argument.name for argument in arguments} <= set(described)
