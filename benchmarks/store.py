"""How a store grows, and how quickly it answers: `python -m benchmarks.store CASE WORK`.

WORK is a folder to build in. A case that was cut short goes on from there.
"""

import argparse
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import farfield
from farfield.flows.publish import thin_earlier_runs
from farfield.steps.datasets import Index, RowIndex
from farfield.steps.embedding.planner import Embed
from farfield.storage.blocks import Blocks
from farfield.storage.catalog import find_catalog, list_runs, write_catalog
from farfield.storage.provenance import format_time, parse_time
from farfield.storage.records import Recipe
from farfield.storage.store import Store, attempt_folder
from farfield.storage.zarrs import Layout
from farfield.study import load_study

NIGHTS, YEAR, MILLION = 30, 365, 1_000_000
TINY = {"timm": "test_resnet", "pretrained": False, "input_size": 32}
_REPORT_PEAK = """import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def fresh_process(code: str) -> tuple[float, float, str]:
    """The seconds, peak megabytes and output of some Python in a new process: the fastest of three."""
    tries = []
    for _ in range(3):
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", _REPORT_PEAK + code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        output, _, kilobytes = done.stdout.rstrip().rpartition("\n")
        tries.append((time.perf_counter() - began, int(kilobytes) * 1024 / 1e6, output))
    return min(tries)


def as_command(*arguments) -> str:
    return f"import sys; sys.argv[1:] = {list(map(str, arguments))}; from farfield.cli import main; main()"


def run(study: Path) -> dict:
    return farfield.run(study, engine="local", workers=1, quiet=True)


def write_study(work: Path, **fields) -> Path:
    work.mkdir(parents=True, exist_ok=True)
    (work / "study.yaml").write_text(json.dumps(fields))
    return work / "study.yaml"


def photo_study(work: Path, images: Path, per_class: int, **fields) -> tuple[Path, list[Path]]:
    """A study of some images from class folders, with the last two as OOD sets, and the unused images."""
    classes = sorted(folder for folder in images.iterdir() if folder.is_dir())
    is_new, spare = not (work / "study.yaml").exists(), []
    for folder in classes:
        files = sorted(folder.iterdir())
        parts = {"train": files[:per_class], "val": files[per_class : per_class + 10]}
        if folder in classes[-2:]:
            parts = {"ood": files[:30]}
        else:
            spare += files[per_class + 10 :]
        for name, chosen in parts.items() if is_new else ():
            (work / name / folder.name).mkdir(parents=True, exist_ok=True)
            for file in chosen:
                shutil.copy(file, work / name / folder.name)
    ood = {folder.name: f"ood/{folder.name}" for folder in classes[-2:]}
    return write_study(work, train="train", val="val", ood=ood, **fields), spare


def nights(options) -> None:
    """Each night train gains an image, and with --remove it also loses one."""
    work, log = options.work, options.work / "nights.json"
    study, spare = photo_study(work, options.images, 12, models=["resnet18.a1_in1k"], keep_runs=3)
    history = json.loads(log.read_text()) if log.exists() else []
    for night in range(len(history), NIGHTS):
        if night:
            shutil.copy(spare[night], work / "train" / spare[night].parent.name)
        if night and options.remove and not (work / f"removed-{night}").exists():
            classes = sorted((work / "train").iterdir())
            min(classes[night % len(classes)].iterdir()).rename(work / f"removed-{night}")
        record = run(study)
        sizes = [file.stat().st_size for file in (work / "store").rglob("*") if file.is_file()]
        history.append({"MB": sum(sizes) / 1e6, "files": len(sizes), "embedded": record["images_embedded"]})
        if not night:
            farfield.open_store(study).intervals().to_parquet(work / "first.parquet")
        log.write_text(json.dumps(history))
        if night + 1 == options.stop_after:
            return

    table = pd.DataFrame(history)
    growth = table[["MB", "files"]].diff()[3:]
    print(f"after one night {table['MB'][0]:.1f} MB in {table['files'][0]} files")
    print(f"after {NIGHTS} nights {table['MB'].iloc[-1]:.1f} MB in {table['files'].iloc[-1]} files")
    print(f"a night, from the fourth:\n{growth.agg(['mean', 'max']).round(3)}")
    print(f"images embedded a night, from the second: {sorted(set(table['embedded'][1:]))}")
    first = farfield.open_store(study, run=list_runs(Store(str(work / "store")))[0].id)
    pd.testing.assert_frame_equal(
        first.intervals(), pd.read_parquet(work / "first.parquet"), check_dtype=False
    )
    print("the first night's metrics and intervals read the same")
    if options.remove:
        shutil.copy(work / "removed-1", work / "train" / spare[-1].parent.name / "back.jpg")
        print(f"images embedded when the first that left comes back: {run(study)['images_embedded']}")


def year(options) -> None:
    """One real run, and copies of it under other keys as the runs of the 364 nights before.

    Under `keep_runs` the first copy is thinned, and its zip file stands for those of the other thinned runs.
    """
    for name, keep_runs in (("one", None), ("whole", None), ("thinned", 3)):
        work = options.work / name
        generator = np.random.default_rng(0)
        files = {dataset: f"{dataset}.npz" for dataset in ("train", "val", "near", "far")}
        sets = {"train": files["train"], "val": files["val"], "ood": {n: files[n] for n in ("near", "far")}}
        study = write_study(work, models=[{"name": "m", "embeddings": sets}], keep_runs=keep_runs)
        if not (work / "store").exists():
            for file in files.values():
                np.savez(work / file, embedding=generator.normal(size=(200, 16)), label=np.arange(200) % 5)
            run(study)
        if name != "one":
            with mock.patch("os.fsync"):
                store = Store(str(work / "store"))
                add_earlier_runs(store, keep_runs + 1 if keep_runs else YEAR)
                if keep_runs:
                    thin_earlier_runs(load_study(study))
                    copy_thinned_run(store)
    for name in () if options.build_only else ("one", "whole", "thinned"):
        study = options.work / name / "study.yaml"
        cases = {
            "plan": as_command("plan", study),
            "open_store": f"import farfield; farfield.open_store({str(study)!r})",
            "store ls": as_command("store", "ls", study),
        }
        for case, code in cases.items():
            seconds, megabytes, output = fresh_process(code)
            assert case != "plan" or "Nothing to do" in output
            print(f"{name:8} {case:11} {seconds:.2f} s, {megabytes:.0f} MB")


def copy_thinned_run(store: Store) -> None:
    runs = list_runs(store)
    for number in range(len(runs), YEAR):
        copy = dataclasses.replace(runs[0], version=f"copy{number}")
        store.backend.create(copy.path, store.backend.read(runs[0].path))


def add_earlier_runs(store: Store, total: int) -> None:
    real = find_catalog(store, "study")
    artifacts = {entry.key: store.open(entry.key) for entry in real.entries}
    files = {key: store.backend.list(artifact.folder) for key, artifact in artifacts.items()}
    for night in range(len(list_runs(store)), total):
        entries = []
        for entry in real.entries:
            old = artifacts[entry.key]
            manifest = old.manifest
            recipe = dataclasses.replace(
                manifest.recipe, settings={**manifest.recipe.settings, "night": night}
            )
            for file in files[entry.key] if not store.has(recipe.key) else ():
                copy = Path(
                    store.location,
                    file.path.replace(old.folder, attempt_folder(recipe.key, manifest.attempt)),
                )
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                copy.hardlink_to(Path(store.location, file.path))
            store.publish(recipe, manifest.attempt, manifest.files, manifest.record)
            entries.append(dataclasses.replace(entry, key=recipe.key))
        then = format_time(parse_time(real.run.published_at) - timedelta(days=YEAR - night))
        earlier = dataclasses.replace(real.run, read_at=then, published_at=then, version=str(night))
        write_catalog(store, dataclasses.replace(real, run=earlier, entries=entries, sizes={}))


def select(options) -> None:
    """100 rows by path from a million of width 512, which take the place of a small study's train set."""
    model = {"name": "m", "timm": "resnet18", "pretrained": False, "input_size": 32}
    study, _ = photo_study(options.work, options.images, 4, models=[model], betas=[])
    store = Store(str(options.work / "store"))
    if not store.exists() or len(list_runs(store)) < 2:
        run(study)
        publish_a_million(store)
    code = f"""import time, numpy as np, farfield
from farfield.storage.local import LocalBackend
chunks, read = [], LocalBackend.read
LocalBackend.read = lambda self, path: chunks.append("embedding/c/" in path) or read(self, path)
rows = np.random.default_rng(0).choice({MILLION}, 100)
paths = [f"n{{row // 1000:08d}}/image_{{row:07d}}.JPEG" for row in rows]
results, times = farfield.open_store({str(study)!r}), [time.perf_counter()]
features = results.features("m", "train")
times.append(time.perf_counter())
values = features.sel(path=paths).embedding.values
times.append(time.perf_counter())
assert (values[:, 0] == rows).all() and sum(chunks) == len(set(rows // 2048))
print("features() %.2f s, sel and read %.2f s," % tuple(np.diff(times)), sum(chunks), "chunks read")"""
    if not options.build_only:
        seconds, megabytes, output = fresh_process(code)
        print(f"{output}; the whole process {seconds:.2f} s, {megabytes:.0f} MB")


def publish_a_million(store: Store) -> None:
    catalog, codes = find_catalog(store, "study"), np.arange(MILLION, dtype=np.int32) // 1000
    digests = np.random.default_rng(0).integers(0, 256, (MILLION, 16), np.uint8)
    recipes = {step.name: Recipe(step.name, step.version, {"rows": MILLION}) for step in (Index, Embed)}
    classes = [f"n{code:08d}" for code in range(1000)]
    samples = {
        "path": [f"{classes[row // 1000]}/image_{row:07d}.JPEG" for row in range(MILLION)],
        "label": np.array(classes, object)[codes],
        "digest": [row.tobytes() for row in digests],
    }
    index = RowIndex(
        rows=MILLION, classes=classes, skipped_count=0, codes=codes, samples=pd.DataFrame(samples)
    )
    index.save(store, recipes[Index.name])
    layout = Layout(("sample", "feature"), (MILLION, 512), "float32", 2048)
    whole = {"digest": (("sample", "byte"), digests)}
    blocks = Blocks.begin(store, recipes[Embed.name].key, {"embedding": layout}, whole)
    for block in blocks.missing():
        numbers = np.arange(MILLION, dtype=np.float32)[layout.rows_of(block)]
        blocks.write(block, {"embedding": np.repeat(numbers[:, None], 512, 1)})
    blocks.finish(recipes[Embed.name], {"rows": MILLION, "width": 512})
    entries = [
        dataclasses.replace(entry, key=recipes[entry.step].key)
        if entry.step in recipes and entry.dataset == "train"
        else entry
        for entry in catalog.entries
    ]
    later = format_time(parse_time(catalog.run.published_at) + timedelta(seconds=1))
    write_catalog(
        store,
        dataclasses.replace(
            catalog, run=dataclasses.replace(catalog.run, published_at=later), entries=entries
        ),
    )


def again(options) -> None:
    """`embed` on files that it has cached. The network is tiny, since only the first call runs it."""
    images, store = str(options.images), str(options.work / "store")
    count = farfield.embed(images, TINY, store, workers=1).sizes["sample"]
    cases = {
        "farfield embed": as_command("embed", images, "--model", json.dumps(TINY), "--store", store),
        "farfield.embed": f"import farfield; farfield.embed({images!r}, {TINY}, {store!r})",
    }
    for case, code in () if options.build_only else cases.items():
        seconds, megabytes, _ = fresh_process(f"import sys; sys.modules['torch'] = None; {code}")
        print(f"{case} on {count:,} unchanged files, with torch barred: {seconds:.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (nights, year, select, again)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=measures)
    parser.add_argument("work", type=lambda text: Path(text).absolute())
    parser.add_argument("images", type=Path, nargs="?", help="class folders, for every case but `year`")
    parser.add_argument("--remove", action="store_true", help="also remove an image each night")
    parser.add_argument("--stop-after", type=int, metavar="NIGHT")
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    os.environ["FARFIELD_CACHE"] = str(arguments.work / "cache")
    measures[arguments.case](arguments)
