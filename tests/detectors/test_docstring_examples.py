"""The examples in the docstrings of the packages that work on plain arrays."""

import doctest
import importlib
import inspect
import pkgutil

import pytest

import farfield

PACKAGES = [f"farfield.{name}" for name in ("anchoring", "detectors", "evaluation", "geometry")]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_example_gives_what_it_shows(package):
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    names = [package, *(module.name for module in found)]
    outcomes = {name: doctest.testmod(importlib.import_module(name)) for name in names}
    assert [name for name, outcome in outcomes.items() if outcome.failed] == []
    assert sum(outcome.attempted for outcome in outcomes.values())


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_its_parameters_and_an_example(package):
    module = importlib.import_module(package)
    public = [getattr(module, name) for name in module.__all__]
    for item in filter(callable, public):
        if item is not farfield.anchoring.Prediction:  # a result, which users do not build
            assert ">>>" in item.__doc__, item
            assert "Parameters" in item.__doc__ + (inspect.getdoc(getattr(item, "fit", item)) or ""), item
