"""How a step's definition gives its key and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.hashing import keyed_fields
from farfield.features.networks.options import Feature
from farfield.steps.core.base import Ref, RunContext, Step, inline, unkeyed
from farfield.steps.core.outputs import Output, array, arrays, recorded, setting, table
from farfield.storage.records import Recipe
from farfield.storage.store import Store


class Result(Output):
    total: float | None
    old: int = recorded(name="stored")
    absent: float | None = None
    values: np.ndarray = array("sample", name="class")
    state: dict = arrays()
    rows: pd.DataFrame | None = table(default=None)
    cut: float | None = setting()


class Example(Step[Result], name="example", version=3):
    cut: float | None
    more: Mapping[str, int] = inline()
    parent: Ref[Result]
    optional: Ref[Result] | None
    parts: Mapping[tuple[int, int], Ref[Result]]
    read: Ref[Result] = unkeyed()
    path: str = unkeyed()
    added_later: int = 5


def example(**changes):
    parents = {"parent": Ref("a", Result), "optional": None, "parts": {(0, 2): Ref("b", Result)}}
    return Example(
        **{"cut": None, "more": {"k": 1}, "read": Ref("c", Result), "path": "/"} | parents | changes
    )


def test_the_key_follows_from_the_fields():
    assert example().recipe == Recipe("example", 3, {"cut": None, "k": 1}, {"parent": "a", "parts 0 2": "b"})
    assert example().inputs == ["a", "b", "c"]
    assert example(path="/moved", read=Ref("d", Result)).ref == example().ref
    assert example(added_later=6).recipe.settings["added_later"] == 6


def test_a_new_field_of_a_feature_stays_out_of_keys_while_it_has_its_default():
    @dataclass(frozen=True)
    class Later(Feature):
        normalise: bool = False

    assert Later().settings() == {"layer": None, "pool": None}
    assert keyed_fields(Later(normalise=True)) == {"normalise": True}


def test_an_output_is_stored_under_its_declared_names_and_read_lazily(tmp_path):
    ctx, step = RunContext(Store(str(tmp_path))), example(cut=0.5)
    ctx.store.initialise()
    ctx.save(step, Result(total=None, old=2, values=np.arange(3.0), state={"mean": np.ones(2)}))
    assert ctx.store.open(step.ref.key).record == {"total": None, "stored": 2, "state": ["mean"]}
    result = ctx.load(step.ref)
    assert (result.total, result.old, result.absent, result.rows, result.cut) == (None, 2, None, None, 0.5)
    assert "values" not in vars(result)
    assert result.values.tolist() == [0, 1, 2] and result.state["mean"].tolist() == [1, 1]
