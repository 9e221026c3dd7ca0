import shutil

import numpy as np
import pytest

import farfield
from farfield import report
from farfield.query.audit import KINDS
from support import (
    TINY,
    cli,
    clustered_rows,
    image_study,
    junk_rows,
    messy_images,
    review,
    write_embeddings,
    write_images,
)

NAMES = ["<b>x</b>", r"$\bad$ & co", "_hidden"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("report"), train=12)
    write_images(study.folder / "data/more", 2, 7000, ["<img src=x onerror=alert(1)>", "$a^$"])
    models = [TINY | {"name": name, "layer": f"layer{number}"} for number, name in enumerate(NAMES, 1)]
    ood = {"<i>odd</i>": {"path": "data/odd", "group": "far"}, "more": {"path": "data/more", "group": "near"}}
    study.edit(models=models, ood=ood, betas=[-1, 2], detectors=["knn"]).run()
    return study


def test_the_page_in_a_browser(study, tmp_path, open_page):
    assert cli("report", study.file, "-o", tmp_path / "r.html")[0] == 0
    page = open_page(tmp_path / "r.html")
    order = ["recommendation", "misses", "flags", "data", "map", "leaderboard", "analyses"]
    assert page.evaluate("[...document.querySelectorAll('section')].map(part => part.id)") == order
    assert "<b>x</b>" in page.inner_text("#leaderboard") and "fpr95, near" in page.inner_text("#leaderboard")
    assert page.locator("b, i:not(.swatch), [onerror]").count() == 0 and page.locator("script").count() == 1
    assert page.locator("figure:visible").count() == 1 and page.locator("figure").count() >= 13
    assert page.evaluate(
        "[...document.querySelectorAll('nav a')].every(link => document.querySelector(link.hash))"
    )
    for summary in page.locator("#analyses summary").all():
        summary.click()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for descending in (False, True):
        page.click("#geometry th:nth-child(2) button")
        column = [float(text) for text in page.locator("#geometry td:nth-child(2)").all_inner_texts()]
        assert len(set(column)) > 2 and column == sorted(column, reverse=descending)
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_shows_the_mistakes_of_the_detector_to_deploy(tmp_path, open_page):
    study = messy_images(tmp_path)
    write_images(tmp_path / "data/odd", 4, 8000, ["cat"])  # these are misses
    study.run()
    results = study.results()
    report.write_report(results, tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    detector = page.inner_text(".choice").split()[0]
    assert detector.endswith("_trimmed")
    val, odd = (results.samples("tiny", name).sort_values(detector) for name in ("val", "odd"))
    threshold = val[detector].iloc[1]  # of 31 scores, the 95% highest are 30
    missed = odd[odd[detector] >= threshold][::-1]
    assert len(missed) and f"catches {1 - len(missed) / 10:.0%} of OOD" in page.inner_text("#recommendation")
    assert [text.split()[-1] for text in page.locator("#misses .tile").all_inner_texts()] == list(
        missed["path"]
    )
    assert page.locator("#misses .tile img").count() == len(missed)
    assert page.locator("#misses .rates div").first.inner_text().split()[:4] == [
        "cat",
        str(len(missed)),
        "of",
        "4",
    ]
    assert page.inner_text("#flags .tile").split()[-1] == val["path"].iloc[0]
    assert page.locator("#flags .rates div").first.inner_text().split()[:2] == [val["label"].iloc[0], "1"]
    # With one model, these would compare nothing.
    assert page.locator("#lid_slope, #accuracy_against_fpr, #best_betas, #geometry table").count() == 0


@pytest.mark.parametrize("reviews", [[], ["data/train/cat/junk.png,in", "data/val/dog/resaved.jpg,in"]])
def test_it_gives_the_audits_counts_once_there_are_any(tmp_path, open_page, reviews):
    study = review(messy_images(tmp_path), *reviews)
    study.run()

    def counts():
        report.write_report(study.results(), tmp_path / "r.html")
        page = open_page(tmp_path / "r.html")
        lines = [row.locator("td").all_inner_texts() for row in page.locator("#data tbody tr").all()]
        return page.text_content("#data"), {
            kind: [int(n) if n.isdecimal() else 0 for n in sets] for kind, *sets in lines
        }

    text, found = counts()
    assert "not checked yet" in text and set(found) == {"leaks", "outliers"} and "exact.png" in text
    assert ("cat/junk.png" in text) == ("dog/resaved.jpg" in text) == (not reviews)
    flagged = farfield.audit(study.file, workers=1, quiet=True).query("flagged").dropna(subset="sample")
    text, found = counts()
    assert "not checked yet" not in text and "owl/again.jpg" in text
    assert found == {
        title: [
            int(((flagged["issue"] == kind) & (flagged["dataset"] == name)).sum())
            for name in ("train", "val")
        ]
        for kind, title in KINDS.items()
    }


def test_an_audit_from_before_a_review_is_not_shown(tmp_path):
    study = messy_images(tmp_path)
    farfield.audit(study.file, workers=1, quiet=True)
    review(study, "data/train/cat/junk.png,in").run()
    report.write_report(study.results(), tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "not checked yet" in page and "near duplicates" not in page


def test_a_detector_that_learns_nothing_from_train_is_deployed_despite_strays(tmp_path):
    (train, labels), (val, val_labels), (near, _) = (clustered_rows(200, seed) for seed in range(3))
    sets = {
        "train": (np.r_[train, junk_rows(4)], np.r_[labels, [0] * 4], 9 * np.eye(3)[np.r_[labels, [0] * 4]]),
        "val": (val, val_labels, 9 * np.eye(3)[val_labels] + val[:, :3] / 9),
        "ood": {"near": {"embedding": near, "logits": near[:, :3] / 9}},  # only their logits differ
    }
    study = {"store": tmp_path / "store", "betas": [0, 1], "models": [{"name": "m", "embeddings": sets}]}
    farfield.run(study, engine="local", workers=1, quiet=True)
    results = farfield.open_store(study)
    report.write_report(results, tmp_path / "r.html")
    assert "md_trimmed" in set(results.metrics()["detector"]) and "stray" not in str(results.recommendation())
    page = (tmp_path / "r.html").read_text()
    assert f'"choice">{results.recommendation().choice}<' in page and "It catches 100%" in page


def test_one_class_gives_no_panel_twice(images, tmp_path):
    images.edit(train="data/train/cat", val="data/val/cat").run()
    results = images.results()
    report.write_report(results, tmp_path / "r.html")
    assert 'id="ratios"' not in (tmp_path / "r.html").read_text()
    assert [len(draw(results).axes) for draw in (report.spectra, report.ablation)] == [1, 1]


def test_a_thinned_run_still_has_its_tables(arrays, tmp_path):
    first = arrays.edit(keep_runs=1).run()["run"]
    write_embeddings(arrays.folder, "m0", seed=5)
    arrays.run()
    report.write_report(arrays.results(run=first), tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert 'id="leaderboard"' in page and 'id="misses"' not in page and "as after thinning" in page


def test_a_report_needs_neither_images_nor_ood_sets(images):
    images.edit(ood=None).run()
    shutil.rmtree(images.folder / "data")
    assert (
        cli("report", images.file, "-o", images.folder / "r.html", "--figures", images.folder / "figures")[0]
        == 0
    )
    page = (images.folder / "r.html").read_text()
    assert "was not measured" in page and "image/jpeg" not in page
    assert {"spectra.svg", "spectra.pdf"} <= {file.name for file in (images.folder / "figures").iterdir()}


def test_precomputed_rows_are_named_by_number(compared, tmp_path):
    results = compared.results()
    report.write_report(results, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.count("<br>row ") == page.count('class="tile ') == 10 and "<br>nan" not in page


def test_long_names_that_differ_in_the_middle_keep_their_own_legend_entries(arrays):
    (model,) = arrays.fields["models"]
    names = [f"vit_base_patch16_clip_224.{part}_ft_in12k_in1k_and_more" for part in ("openai", "laion2")]
    arrays.edit(models=[model | {"name": name} for name in names]).run()
    first, second = (text.get_text() for text in report.spectra(arrays.results()).legends[0].get_texts())
    assert first != second
