"""The manual's examples: `bash` and `python` blocks run in order, and `console` blocks are parsed."""

import re
import shlex
import shutil
import tomllib

import pytest
import timm
import torch
import typer.main
import yaml

import farfield
from farfield.cli import app
from farfield.features.data.options import Dataset
from farfield.features.networks import from_timm, from_transformers
from farfield.features.networks.sources import TimmSource
from farfield.flows.engines import execute
from farfield.query import Results
from farfield.query.tables import TABLES
from farfield.steps.core.workers import Compute
from farfield.study import Model, Study, load_study
from support import ROOT, cli, draw, write_images

SMALL_MODEL = "{name: resnet18-small, timm: resnet18.a1_in1k, input_size: 64, fuse: true}"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], key=lambda page: page.stem != "tutorial")


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def in_this_process(run, **_):
    run.compute = Compute(workers=1)
    execute(run)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The tutorial's folder. Tiny networks stand in for the hub's, and the steps run without Prefect."""
    folder = tmp_path_factory.mktemp("manual")
    write_images(folder / "photos", 60, classes=["ash", "birch", "elm", "oak", "yew"])
    write_images(folder / "other", 10, classes=["objects", "scenes"])
    write_images(folder / "incoming/2026-03-02", 10, seed=900, classes=["ash", "birch"])
    (folder / "new").mkdir()
    draw(1, 1).save(folder / "new/0001.jpg")
    marked = [f"incoming/2026-03-02/birch/090{number}.png,out" for number in range(3)]
    (folder / "reviews.csv").write_text("\n".join(["path,verdict", *marked]))
    real = timm.create_model

    def create(source, **extra):
        torch.manual_seed(sum(source.name.encode()))
        return real("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **extra), None

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(from_timm, "create", create)
        patch.setattr(from_transformers, "load", lambda source: from_timm.load(TimmSource("resnet34")))
        for verb in ("study", "audit"):
            patch.setattr(f"farfield.flows.{verb}.execute", in_this_process)
        yield folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run(page, workspace):
    if page.stem != "tutorial" and not (workspace / "study.yaml").exists():
        test_examples_run(PAGES[0], workspace)
    names = {}
    for kind, text in blocks(page):
        if kind == "python":
            exec(compile(text, page.name, "exec"), names)
        elif kind == "yaml":
            images = {} if "embeddings:" in text else {"models": ["resnet18"], "train": "a", "val": "b"}
            assert load_study(images | yaml.safe_load(text)).models
            if text.startswith("# add to study.yaml"):
                with (workspace / "study.yaml").open("a") as study:
                    study.write(text)
        for line in re.findall(r"(?m)^farfield (.*)", text) if kind in ("bash", "console") else ():
            arguments = shlex.split(line, comments=True)
            if kind == "console":
                typer.main.get_command(app).commands[arguments[0]].make_context("", arguments[1:])
            else:
                status, _, err = cli(*arguments)
                assert status == 0, f"{line}\n{err}"


def test_the_demo_tells_its_story_with_little_noise(workspace, monkeypatch):
    monkeypatch.setattr("farfield.cli.demo_study._MODELS", [SMALL_MODEL])
    status, out, err = cli("demo", "shown")
    assert status == 0, err
    assert re.search(r"plain Mahalanobis +at unit length +fused\n─+\nresnet18-small( +[01]\.\d{3}){3}", out)
    assert re.search(r"1-monday +no alarm.*\n2-tuesday +ALARM", out) and "new group" in out
    before, after = map(int, re.search(r"9s +(\d+) of \d+ +(\d+) of", out).groups())
    assert after > before and len((out + err).splitlines()) < 60
    assert all(
        (workspace / "shown" / page).exists() for page in ("audit.html", "report.html", "explain.html")
    )
    for line in re.findall(r"(?m)^  farfield ((?:score|results) .*)", out):
        assert cli(*shlex.split(line))[0] == 0
    shutil.rmtree(workspace / "shown")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text()) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, anchor


def test_no_page_is_long_but_the_methods():
    lengths = {page.stem: len(page.read_text().split()) for page in ROOT.glob("docs/*.md")}
    assert [name for name, words in lengths.items() if words > 1500] == ["methods"]


def test_every_key_command_and_query_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    queries = [name for name in vars(Results) if not name.startswith("_")]
    for name in (*Study.model_fields, *Model.model_fields, *Dataset.model_fields, *queries, *TABLES):
        assert re.search(rf"`(--table )?{name}\b", manual), name
    for name in typer.main.get_command(app).commands:
        assert f"`farfield {name}" in manual


def test_the_version_is_the_projects_and_has_release_notes():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (farfield.__version__, cli("--version")[1]) == (version, f"farfield {version}\n")
    assert f"## {version}" in (ROOT / "CHANGELOG.md").read_text()
