"""One network on one device: its arithmetic, and its memory."""

from types import SimpleNamespace

import pytest
import torch

from farfield.anchoring.trainer import half_type
from farfield.features.extraction.devices import emulates_bfloat16
from farfield.features.extraction.extractor import Extractor
from farfield.features.networks.loading import load_network, resolve
from farfield.features.networks.options import Feature
from farfield.features.networks.sources import FactorySource, TimmSource

CPU = torch.device("cpu")
BATCH = torch.randn(7, 3, 32, 32, generator=torch.Generator().manual_seed(0))
BACKENDS = torch.backends
OPERATIONS = (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv)


def tiny(name="test_resnet"):
    return load_network(TimmSource(name, pretrained=False, preprocessing={"input_size": 32}))


def flags():
    return [operation.fp32_precision for operation in OPERATIONS]


@pytest.fixture
def restored_flags():
    before = flags()
    yield
    torch.set_float32_matmul_precision("highest")
    for operation, value in zip(OPERATIONS, before, strict=True):
        operation.fp32_precision = value


USERS_SETTINGS = {
    "exact convolutions": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
    "TF32 products": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "TF32 products, the old way": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "bfloat16 products": lambda: torch.set_float32_matmul_precision("medium"),
}


@pytest.mark.parametrize("setting", USERS_SETTINGS)
@pytest.mark.parametrize(("precision", "on_gpu"), [("float32", "ieee"), ("tf32", "tf32")])
def test_a_users_torch_settings_neither_reach_the_network_nor_change(
    restored_flags, setting, precision, on_gpu
):
    network, seen = tiny("test_vit"), []
    extractor = Extractor(network, [Feature()], CPU, precision)
    expected = extractor.run(BATCH)
    network.module.norm.register_forward_pre_hook(lambda *_: seen.append(flags()))
    USERS_SETTINGS[setting]()
    chosen = flags()
    with torch.autocast("cpu"):
        torch.testing.assert_close(extractor.run(BATCH), expected, atol=0, rtol=0)
    assert seen == [[on_gpu, on_gpu, "ieee", "ieee"]]
    assert flags() == chosen


def older_flags():
    """The value of each flag of torch's older interface, or None where reading it raises."""
    values = []
    for read in (lambda: BACKENDS.cudnn.allow_tf32, lambda: BACKENDS.cuda.matmul.allow_tf32):
        try:
            values.append(read())
        except RuntimeError:
            values.append(None)
    return values


@pytest.mark.parametrize("setting", USERS_SETTINGS)
@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_network_may_use_torchs_older_flags(restored_flags, setting, precision):
    network, seen = tiny("test_vit"), []

    def use_flags(*_):
        with BACKENDS.cudnn.flags(enabled=True, deterministic=True):
            pass
        seen.append([*older_flags(), BACKENDS.cudnn.conv.fp32_precision == "tf32"])

    network.module.norm.register_forward_pre_hook(use_flags)
    USERS_SETTINGS[setting]()
    chosen = older_flags(), flags()
    Extractor(network, [Feature()], CPU, precision).run(BATCH)
    assert seen == [[precision == "tf32"] * 3] and (older_flags(), flags()) == chosen


@pytest.mark.parametrize("feature", [Feature(), Feature(pool="token"), Feature("blocks.0", "token")])
def test_a_class_token_does_not_keep_the_other_tokens(feature):
    (rows,) = Extractor(tiny("test_vit"), [feature], CPU).run(BATCH)
    assert rows.untyped_storage().nbytes() == rows.nbytes


def test_a_factory_may_move_its_network_to_a_gpu(tmp_path):
    """The network plays one on a GPU: it refuses images from the CPU until it has been moved there."""
    (tmp_path / "moved.py").write_text("""
import torch
from torchvision import transforms

class Moved(torch.nn.Sequential):
    place = "cuda"

    def _apply(self, function, recurse=True):
        self.place = function(torch.empty(0)).device.type
        return super()._apply(function, recurse)

    def forward(self, images):
        assert images.device.type == self.place
        return super().forward(images)

def build():
    return Moved(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()), transforms.ToTensor()
""")
    source = FactorySource("moved:build", folder=str(tmp_path))
    assert resolve(source, load_network(source), Feature()).width == 12


@pytest.mark.parametrize(("major", "half"), [(7, torch.float16), (8, torch.bfloat16)])
def test_emulated_bfloat16_does_not_count(monkeypatch, major, half):
    """A V100 and a T4 have the compute capability 7, and can make a bfloat16 tensor all the same."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert torch.cuda.is_bf16_supported()
    assert half_type(torch.device("cuda")) == half
    assert emulates_bfloat16(torch.device("cuda")) == (major == 7)


def cramped(error, most):
    network = tiny()

    def check(_module, inputs):
        if len(inputs[0]) > most:
            raise error

    network.module.conv1.register_forward_pre_hook(check)
    return Extractor(network, [Feature()], CPU)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB)."),
        RuntimeError("Invalid buffer size: 11.72 GB"),
    ],
)
def test_a_batch_that_does_not_fit_is_halved(error):
    expected = Extractor(tiny(), [Feature()], CPU).run(BATCH)
    torch.testing.assert_close(cramped(error, 2).run(BATCH), expected, atol=1e-5, rtol=0)
    with pytest.raises(type(error)):
        cramped(error, 0).run(BATCH)


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        cramped(RuntimeError("shapes cannot be multiplied"), 2).run(BATCH)


def test_compiling_serves_one_shape_and_is_dropped_if_it_changes_the_rows(monkeypatch, caplog):
    expected, calls = Extractor(tiny(), [Feature()], CPU).run(BATCH), []
    compile_graph = torch.compile

    def counting(graph, _inputs):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", lambda network, **_: compile_graph(network, backend=counting))
    extractor = Extractor(tiny(), [Feature()], CPU, compile=True)
    torch.testing.assert_close(extractor.run(BATCH), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(extractor.run(BATCH[:3])[0], expected[0][:3], atol=1e-5, rtol=0)
    assert len(calls) == 2  # the check, and the batch of that shape

    monkeypatch.setattr(torch, "compile", lambda network, **_: lambda batch: network(batch * 1.01))
    torch.testing.assert_close(Extractor(tiny(), [Feature()], CPU, compile=True).run(BATCH), expected)
    assert "runs without --compile" in caplog.text and "differ" in caplog.text
