import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import farfield
from farfield.errors import InputError
from farfield.features.extraction import given_images
from services import answers, service
from support import ROOT, draw, free_port, python, wait_for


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


def scores(verdicts):
    return pytest.approx([verdict.score for verdict in verdicts], rel=1e-3)


@pytest.mark.parametrize("form", ["pages", "closed", "array", "grey", "buffer", "file"])
def test_each_frame_of_a_stream_gets_its_own_verdict(exported, tmp_path, form):
    detector, file = farfield.load_detector(exported), tmp_path / "frame.tif"
    frames = [draw(0, kind).convert("L" if form == "grey" else "RGB") for kind in range(4)]

    def stream():
        pixels, buffer = np.array(frames[0]), bytearray()
        for frame in frames:
            frame.save(file)
            pixels[:], buffer[:] = frame, encoded(frame)
            with Image.open(file) as opened:
                yield {"closed": opened, "buffer": buffer, "file": file}.get(form, pixels)

    frames[0].save(file, save_all=True, append_images=frames[1:])
    with Image.open(file) as pages:
        verdicts = detector.score(ImageSequence.Iterator(pages) if form == "pages" else stream())
    assert [verdict.score for verdict in verdicts] == scores(detector.score(frames))


def test_an_image_that_was_closed_unread_is_refused(exported, tmp_path):
    draw(0).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(InputError, match="closed"):
        farfield.load_detector(exported).score([image])


def test_a_long_stream_is_read_only_a_little_ahead(exported, monkeypatch):
    monkeypatch.setattr(given_images, "_MAX_BLOCK_BYTES", 2 * 4 * 24 * 24)
    detector, scored, waiting = farfield.load_detector(exported), [], []
    judge = detector.verdicts
    monkeypatch.setattr(detector, "verdicts", lambda layers: scored.extend(layers[0]) or judge(layers))

    def stream():
        for number in range(250):
            waiting.append(number - len(scored))
            yield draw(number)

    assert len(detector.score(stream())) == 250 and max(waiting) < 200


@pytest.mark.parametrize("name", ["fused", "knn"])
def test_copies_of_a_detector_and_of_its_module_score_the_same(small, tmp_path, name):
    detector, images = farfield.export(small.file, tmp_path / "d", detector=name), [draw(0), draw(0, 1)]
    expected, batch = scores(detector.score(images)), torch.stack([*map(detector.transform, images)])
    for clone in (copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))):
        assert [verdict.score for verdict in clone(detector).score(images)] == expected
        assert clone(detector.module())(batch).tolist() == expected


FORKING_SERVICE = """
import os, signal, sys, threading
import numpy as np, torch
import farfield

torch.set_num_threads(2)
images = np.random.default_rng(0).integers(0, 256, (64, 24, 24, 3), np.uint8)
detector = farfield.load_detector(sys.argv[1])

def fork_a_worker():
    if not (worker := os.fork()):
        signal.alarm(60)
        print(detector.score(images)[0].score, flush=True)
        os._exit(0)
    assert os.waitpid(worker, 0)[1] == 0

def keep_scoring():
    while not done.is_set():
        detector.score(images)

fork_a_worker()
print(detector.score(images)[0].score, flush=True)
fork_a_worker()
done = threading.Event()
threading.Thread(target=keep_scoring, daemon=True).start()
for _ in range(3):
    fork_a_worker()
os._exit(0)
"""


def test_forked_workers_score_whether_or_not_the_parent_has(small, tmp_path):
    farfield.export(small.file, tmp_path / "d", detector="knn")
    printed = python(FORKING_SERVICE, tmp_path / "d", env={"OMP_NUM_THREADS": "2"})
    found = [float(line) for line in printed.split()]
    assert found == pytest.approx([found[1]] * 6, rel=1e-3)
