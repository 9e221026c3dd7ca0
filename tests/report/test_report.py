import shutil

import pytest
from playwright.sync_api import sync_playwright

from farfield import report
from support import TINY, cli, image_study, write_images

NAMES = ["<b>x</b>", r"$\bad$ & co", "_hidden"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("report"), train=12)
    write_images(study.folder / "data/more", 2, 7000, ["<img src=x onerror=alert(1)>", "$a^$"])
    models = [TINY | {"name": name, "layer": f"layer{number}"} for number, name in enumerate(NAMES, 1)]
    ood = {"<i>odd</i>": {"path": "data/odd", "group": "far"}, "more": {"path": "data/more", "group": "near"}}
    study.edit(models=models, ood=ood, betas=[-1, 2], detectors=["knn"]).run()
    return study


def test_the_page_in_a_browser(study, tmp_path):
    browser_path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if browser_path is None:
        pytest.skip("needs Chromium on the PATH")
    assert cli("report", study.file, "-o", tmp_path / "r.html")[0] == 0
    with sync_playwright() as playwright:
        page, trouble, requests = playwright.chromium.launch(executable_path=browser_path).new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda found: trouble.append(found))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "r.html").as_uri())
        assert not trouble and [url for url in requests if not url.startswith("data:")] == [
            (tmp_path / "r.html").as_uri()
        ]
        assert page.locator("section").first.get_attribute("id") == "recommendation"
        assert "<b>x</b>" in page.inner_text("#leaderboard") and "fpr95, near" in page.inner_text(
            "#leaderboard"
        )
        assert page.locator("b, i, [onerror]").count() == 0 and page.locator("script").count() == 1
        assert page.locator(".strip img").count() == 8 + 6 + 4 and page.locator("figure").count() >= 13
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate(
            "[...document.querySelectorAll('nav a')].every(link => document.querySelector(link.hash))"
        )
        for descending in (False, True):
            page.click("#geometry th:nth-child(2) button")
            column = [float(text) for text in page.locator("#geometry td:nth-child(2)").all_inner_texts()]
            assert len(set(column)) > 2 and column == sorted(column, reverse=descending)
        for width in (1280, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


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
    assert page.count("<br>row ") == 3 * 8 and "<br>nan" not in page


def test_long_names_that_differ_in_the_middle_keep_their_own_legend_entries(arrays):
    (model,) = arrays.fields["models"]
    names = [f"vit_base_patch16_clip_224.{part}_ft_in12k_in1k_and_more" for part in ("openai", "laion2")]
    arrays.edit(models=[model | {"name": name} for name in names]).run()
    first, second = (text.get_text() for text in report.spectra(arrays.results()).legends[0].get_texts())
    assert first != second
