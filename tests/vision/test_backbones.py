import pytest
import torch
from safetensors.torch import save_file

from common.errors import UserError
from tasks.vision.backbones import FrozenNorm, ResNet


@pytest.mark.parametrize("side", [3, 9])
def test_the_folded_norm_equals_batch_norm_in_evaluation(side):
    conv, ours, theirs = torch.nn.Conv2d(3, 4, 3, 2, 1, bias=False), FrozenNorm(4), torch.nn.BatchNorm2d(4).eval()
    state = {name: torch.rand(4) for name in ours.state_dict()}
    ours.load_state_dict(state)
    theirs.load_state_dict(state, strict=False)
    x = torch.randn(2, 3, side, side)
    torch.testing.assert_close(ours(conv, x), theirs(conv(x)))


def test_local_weights_load_and_adapt_to_one_band(tmp_path):
    colour, grey = ResNet("tiny", 2), ResNet("tiny", 2, in_channels=1)
    save_file(colour.state_dict(), tmp_path / "w.safetensors")
    grey.load_pretrained(str(tmp_path / "w.safetensors"))
    x = torch.randn(1, 1, 33, 47)
    assert [tuple(level.shape[1:]) for level in grey(x)] == [(16, 17, 24), (16, 9, 12), (32, 5, 6)]
    torch.testing.assert_close(grey(x)[-1], colour(x.expand(-1, 3, -1, -1))[-1], atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="does not hold resnet18 weights"):
        ResNet("resnet18", 2).load_pretrained(str(tmp_path / "w.safetensors"))


def test_weights_that_cannot_be_had_say_how_to_go_without(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(UserError, match="`none` to start from random weights"):
        ResNet("resnet18", 1).load_pretrained()
