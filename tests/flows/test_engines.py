"""The scheduler, and what the two engines and the schedules have in common."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from farfield.errors import StoreError, TransientError
from farfield.flows import engines
from farfield.flows.scheduler import schedule
from farfield.steps.core.base import Job, Ref, Step
from farfield.steps.core.outputs import Output
from farfield.steps.metrics import IdOnly
from support import Study, python, run_json


class Nothing(Output):
    pass


class Link(Step[Nothing], name="link"):
    title: str
    parent: Ref[Nothing] | None


class Heavy(Link):
    exclusive = "memory"


def job(title, parent=None, kind=Link):
    return Job(kind(title=title, parent=parent and parent.step.ref), title, None, None)


def scheduled(jobs, work):
    """The titles of the jobs that were stored, in order, and of those that failed."""
    stored = {}

    def run(batch):
        work(batch.jobs[0].model)
        stored[batch.jobs[0].key] = batch.jobs[0].model

    with ThreadPoolExecutor(8) as pool:
        ended = list(schedule(jobs, lambda batch: pool.submit(run, batch), stored.__contains__, lambda: None))
    return list(stored.values()), [item.model for _, missing, _ in ended for item in missing]


def test_inputs_come_first_and_a_failure_stops_only_what_depends_on_it():
    a, bad = job("a"), job("bad")
    b, doomed = job("b", a), job("doomed", bad)
    jobs = [job("c", b), job("doomed too", doomed), doomed, b, bad, a]
    assert scheduled(jobs, lambda title: 1 / (title != "bad")) == (["a", "b", "c"], ["bad"])


def test_exclusive_steps_take_turns():
    running, most = [], []

    def work(title):
        running.append(title)
        sum(range(300_000))
        most.append(len(running))
        running.remove(title)

    assert len(scheduled([job(str(number), kind=Heavy) for number in range(6)], work)[0]) == 6
    assert max(most) == 1


def test_a_broken_store_ends_the_run():
    def work(title):
        raise StoreError("full")

    with pytest.raises(StoreError):
        scheduled([job("a")], work)


def test_the_local_engine_retries_a_passing_fault(arrays, monkeypatch):
    faults, real = [TransientError("dropped"), ConnectionError()], IdOnly.run

    def flaky(self, ctx):
        if faults:
            raise faults.pop()
        return real(self, ctx)

    monkeypatch.setattr(engines, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(IdOnly, "run", flaky)
    assert not arrays.run()["failed"] and not faults


def test_a_small_local_run_imports_neither_prefect_nor_dask(arrays):
    code = """import sys, farfield
assert farfield.run(sys.argv[1], engine='local')['computed']
print({'prefect', 'distributed', 'torch'} & set(sys.modules))"""
    assert python(code, arrays.file) == "set()\n"


def test_the_local_engine_on_dask_gives_the_same_results(arrays):
    other = Study(arrays.folder / "other.yaml").edit(**arrays.fields | {"store": "other"})
    record, err = run_json(other, "--engine", "local", "--workers", "2")
    assert "Prefect" not in err and len(record["computed"]) == len(arrays.run()["computed"])
    assert other.store.keys() == arrays.store.keys()
    pd.testing.assert_frame_equal(other.results().metrics(), arrays.results().metrics())
