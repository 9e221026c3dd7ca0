import io
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL import Image

import farfield
from farfield.errors import InputError
from services import answers, service
from support import ROOT, draw, free_port, wait_for


def encoded(image):
    image.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def test_an_image_scores_the_same_in_every_form(exported, tmp_path):
    detector, image, file = farfield.load_detector(exported), draw(0), tmp_path / "a.png"
    image.save(file)
    pixels, content = np.asarray(image), file.read_bytes()
    forms = [file, str(file), image, content, bytearray(content), pixels, np.asarray(image.convert("RGBA"))]
    verdicts = detector.score(forms)
    assert [verdict.path for verdict in verdicts] == [str(file)] * 2 + [None] * 5
    verdicts += [verdict for form in forms for verdict in detector.score(form)]
    verdicts += detector.score(np.stack([pixels] * 2)) + detector.score(np.array([str(file)]))
    assert [verdict.score for verdict in verdicts] == pytest.approx([verdicts[0].score] * 17, rel=1e-3)
    grey = image.convert("L")
    assert detector.score(np.asarray(grey)) == detector.score(grey) and detector.score([]) == []


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3)), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"not \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), "must have the shape"),
        (np.zeros((1, 2000, 3), np.uint8), "the limit is 1000 to 1"),
        (b"text", "no known image format"),
        (io.BytesIO(b"text"), "not a BytesIO"),
        (Image.open(io.BytesIO(encoded(draw(0))[:90])), "truncated"),
        (None, "not a NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused(exported, image, message):
    with pytest.raises(InputError, match=message):
        farfield.load_detector(exported).score(image)


@pytest.mark.parametrize("name", ["fused", "knn"])
def test_threads_get_their_own_verdicts(small, tmp_path, name):
    """`fused` reads its inner layer through a hook, which every thread's forward pass would trigger."""
    detector = farfield.export(small.file, tmp_path / "d", detector=name)
    requests = [[encoded(draw(seed, seed % 5))] * (1 + seed % 3) for seed in range(48)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(detector.score, requests))
    assert together == [detector.score(request) for request in requests]


def test_the_example_service(exported):
    port, content = free_port(), encoded(draw(0))
    url, settings = f"http://127.0.0.1:{port}", {"DETECTOR": str(exported), "MOST_BYTES": str(len(content))}
    command = [
        "uvicorn",
        "--app-dir",
        ROOT / "examples",
        "service:app",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    with service(*command, env=settings) as process, httpx.Client(trust_env=False, timeout=60) as client:
        wait_for(lambda: process.poll() is not None or answers(f"{url}/openapi.json"))
        assert client.post(f"{url}/score", content=content + b"!").status_code == 413
        assert client.post(f"{url}/score", content=iter([content, b"!"])).status_code == 413
        broken = client.post(f"{url}/score", content=content[:90])
        assert broken.status_code == 422 and "Cannot decode" in broken.json()["detail"]
        answer = client.post(f"{url}/score", content=content).json()
    (verdict,) = farfield.load_detector(exported).score(content)
    assert answer.pop("score") == pytest.approx(verdict.score, rel=1e-3)
    assert answer == {name: getattr(verdict, name) for name in ("p_value", "is_ood", "nearest_class")}
