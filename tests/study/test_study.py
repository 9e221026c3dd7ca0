import json

import pytest

from farfield.errors import InputError
from farfield.study import load_study
from support import cli, write_images

BASE = "models: [resnet18]\ntrain: a\nval: b\n"


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    return load_study(tmp_path / "s.yaml")


def test_defaults_and_paths(tmp_path):
    study = load(tmp_path, BASE + "ood:\n  x: sub\\dir\n")
    assert (study.name, study.store, study.ood["x"].path) == ("s", f"{tmp_path}/store", f"{tmp_path}/sub/dir")
    assert len(study.betas) == 21 and study.betas[-1] == 3


@pytest.mark.parametrize(
    ("betas", "expected"),
    [
        ("[2, 2.0000001, -0.0]", [0, 1, 2]),
        ("{start: 0.1, stop: 0.3, step: 0.1}", [0, 0.1, 0.2, 0.3, 1]),
        ("[]", [0, 1]),
    ],
)
def test_betas(tmp_path, betas, expected):
    assert load(tmp_path, f"{BASE}betas: {betas}").betas == expected


def test_names_stay_text_and_arguments_get_types(tmp_path):
    text = "models: [{name: 010, timm: x, arguments: {a: 1e-3, b: '2', c: true, d: token, e: null}}]"
    text += "\ntrain: a\nval: b\nood: {no: c, 1.10: d}"
    study = load(tmp_path, text)
    assert (study.models[0].name, list(study.ood)) == ("010", ["no", "1.10"])
    assert study.models[0].arguments == {"a": 0.001, "b": "2", "c": True, "d": "token", "e": None}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(tmp_path, encoding):
    text = BASE + "name: été\n"
    assert load(tmp_path, text.replace("\n", "\r\n"), encoding) == load(tmp_path, text)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "beats: [1]", r"line 4: unknown key 'beats'. Did you mean 'betas'\?"),
        (
            BASE + "ood:\n  x: {path: p, grup: far}",
            r"line 5, ood.x: unknown key 'grup'. Did you mean 'group'",
        ),
        (BASE + "val: c", "line 4: the key 'val' is repeated from line 3"),
        (BASE + "ood: {val: c}", "'val' is reserved"),
        (BASE + "ood: {x: c}\nshifted: {x: d}", "'x' is used twice"),
        (BASE + "ood:\n  x:\n", "line 5, ood.x: expected a path"),
        (BASE + "shrinkage: lots", "auto or none, or a number"),
        (BASE + "betas: {start: 0, stop: 1, step: 1e-9}", "from 1 to 1,001"),
        (BASE + "betas: [nan]", "line 4, betas"),
        (BASE + "detectors: [kNN]", "Did you mean 'knn'"),
        (BASE + "store: s3://key:secret@bucket/x", "must not hold credentials"),
        (BASE + "ood:\n\tx: y", "line 5: .* not tabs"),
        ("models: [a, a]\ntrain: a\nval: b", "'a' is repeated"),
        ("models: [{name: a}]", "exactly one of"),
        ("models: [{name: a, hf: x, checkpoint: y}]", "`checkpoint` has no meaning"),
        ("models: [a]\ntrain: a", "hold_out"),
        ("train: a", "`models:` is missing"),
        ("", "must hold keys"),
        ("a: &a [*a]", "contains itself"),
        ("a: " + "[" * 100_000, "nested more than 32"),
        (LAUGHS, "more than 200,000 values"),
        ("#" * (3 << 20), "the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_name_the_file_the_line_and_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        load(tmp_path, text)
    assert "s.yaml" in str(caught.value) and "secret" not in str(caught.value)


def test_init_writes_a_study_that_loads_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "my: photos #1", 4)
    write_images(tmp_path / "no", 1)
    assert cli("init", "my: photos #1", "--ood", "no", "-o", "sub/s.yaml")[0] == 0
    study = load_study("sub/s.yaml")
    assert (study.train.path, study.val.hold_out, list(study.ood)) == (
        f"{tmp_path}/my: photos #1",
        0.25,
        ["no"],
    )
    assert [(model.name, model.timm or model.hf, model.fuse) for model in study.models] == [
        ("resnet18.a1_in1k", "resnet18.a1_in1k", True),
        ("dinov2-small", "facebook/dinov2-small", True),
    ]
    assert cli("init", "my: photos #1", "--model", "test_resnet", "-o", "named.yaml")[0] == 0
    assert [(model.timm, model.fuse) for model in load_study("named.yaml").models] == [("test_resnet", True)]
    status, _, err = cli("init", "no", "-o", "sub/s.yaml")
    assert status == 2 and "exists already" in err


def test_the_schema_accepts_short_forms_and_refuses_typos():
    import jsonschema

    schema = json.loads(cli("schema")[1])
    study = {
        "models": ["resnet18", {"timm": "x", "input_size": 64}],
        "train": "a",
        "val": {"hold_out": 0.2},
        "betas": {"step": 0.5},
    }
    jsonschema.validate(study, schema)
    with pytest.raises(jsonschema.ValidationError, match="beats"):
        jsonschema.validate(study | {"beats": [1]}, schema)
