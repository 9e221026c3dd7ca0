import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import farfield
from farfield.report.monitor_page import class_mix, class_rates, flag_rates, score_ranges
from support import image_study, write_images

ODD = "z <img src=x onerror=alert(1)> $a^$"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    study = image_study(tmp_path_factory.mktemp("monitor"), train=30, val=20)
    study.run()
    farfield.export(study.file, study.folder / "detector", detector="md", beta=1, accept=0.9)
    write_images(study.folder / "new/a", 5, 100, ["cat", "dog"])
    (study.folder / "new/empty").mkdir()
    shutil.copytree(study.folder / "data/train/owl", study.folder / "new/train")
    write_images(study.folder / "new" / ODD, 12, 200, ["<b>weed"])
    (study.folder / "new" / ODD / "<i>broken.png").touch()
    return study.folder


def monitor(folder, **options):
    return farfield.monitor(folder / "detector", folder / "new", **{"store": folder / "store"} | options)


def test_the_page_in_a_browser(folder, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on the PATH")
    file = tmp_path / "monitor.html"
    monitor(folder, page=file, study=folder / "study.yaml")
    farfield.explain(folder / "detector", folder / "new", folder / "store", page=tmp_path / "explain.html")
    with sync_playwright() as playwright:
        page, trouble, requests = playwright.chromium.launch(executable_path=browser).new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda item: trouble.append(item))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert not trouble and [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert "2 alarms in 4 batches" in page.inner_text("#status") and ODD in page.inner_text("#status")
        assert "<i>broken.png" in page.inner_text("#batch-0") and not page.locator("b, i, [onerror]").count()
        assert page.locator(".pairs img").count() == 3 * 4 * 2
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

        page.click("#batches a:text-is('train')")  # these are train images, so each is its own nearest
        for pair in page.locator("#batch-1 .pairs > div").all():
            assert pair.is_visible()
            image, nearest = pair.locator("> div").all_inner_texts()
            assert nearest.splitlines()[-1] == next(
                line for line in image.splitlines() if "/" in line
            ).replace("train/", "owl/")
        source = page.locator("#batch-0 img").first.get_attribute("src").partition(",")[2]
        shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(source)))).mean((0, 1))
        real = np.asarray(Image.open(folder / "new" / ODD / "<b>weed/0200.png")).mean((0, 1))
        np.testing.assert_allclose(shown, real, atol=6)
        assert (
            "What to do" in page.inner_text("#status") and page.locator("#class-rates tbody tr").count() == 3
        )
        for name in ("monitor.html", "explain.html"):
            page.goto((tmp_path / name).as_uri())
            for width in (1280, 380):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".group").first.locator(".tile img").count() == 12
        assert f"{ODD}/<b>weed/0200.png" in page.inner_text("#group-0")
        assert not trouble and not page.locator("b, i, [onerror]").count()


def test_the_figures_show_the_historys_numbers(folder):
    result = monitor(folder)
    first = result.batches[0]
    (axes,) = flag_rates(result).axes
    points = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert points["alarm"] == [[3, 1.0]] and points["no alarm"][0] == [0, first.flagged / 10]
    band, limit = (patch.get_data() for patch in axes.patches)
    assert (band.baseline[0] * 10, band.values[0] * 10) == pytest.approx(result.test.usual_range(10))
    assert limit.values[0] == first.alarm_from / 10 and np.isnan(limit.values[1])
    bars = {bar.get_label(): list(bar.datavalues) for bar in class_mix(result).axes[0].containers}
    assert (bars["cat"][:3], bars["owl"][:3]) == ([0.5, 0, 0], [0, 0, 1])
    assert bars["cat"][-1] == pytest.approx(1 / 3)  # the expected mix
    cats = result.verdicts("a").query("nearest_class == 'cat'")
    assert {row[0]: row[1] for row in class_rates(result)}["cat"] == f"{cats['is_ood'].mean():.1%}"
    ranges = [line.get_ydata() for line in score_ranges(result).axes[0].lines if line.get_label() == "alarm"]
    np.testing.assert_allclose(ranges, [result.verdicts(ODD)["score"].quantile([0.25, 0.75])])


def test_the_page_shows_what_is_at_hand(folder, tmp_path):
    file = tmp_path / "monitor.html"
    monitor(folder, page=file)
    text = file.read_text()
    assert (text.count("nearest in train"), text.count("image/jpeg")) == (12, 12) and "--study" in text
    monitor(folder, page=file, store=tmp_path / "store")
    assert "nearest in train" not in file.read_text() and "--study" in file.read_text()

    (tmp_path / "emptied").mkdir()
    arguments = folder / "detector", tmp_path / "emptied", folder / "store"
    farfield.monitor(*arguments, page=file, name=str(folder / "new"))
    assert "2 alarms in 4 batches" in file.read_text() and "image/jpeg" not in file.read_text()
    farfield.monitor(*arguments, page=file)
    assert "no subfolders yet" in file.read_text()


def test_the_page_names_the_folder_without_its_place_on_this_machine(folder, tmp_path):
    monitor(folder, page=tmp_path / "monitor.html")
    page = (tmp_path / "monitor.html").read_text()
    assert "watching new<" in page and str(folder) not in page
