"""The segmenter's windows, memory and messages, on a tiny random SAM 2."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

from common import UserError
from tasks.vision.segmentation import Prompt, Segmenter, box_of
from tests.vision.tiny_segmenter import save_tiny_segmenter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("transformers")
    return save_tiny_segmenter(tmp_path_factory.mktemp("sam"))


def test_the_session_stays_the_same_size_and_forgetting_changes_no_mask(folder, monkeypatch):
    before = torch.get_rng_state()
    segmenter = Segmenter(str(folder), "cpu", 64)
    assert torch.equal(torch.get_rng_state(), before)
    pictures = np.random.default_rng(0).integers(0, 255, (12, 40, 60, 3), np.uint8)
    sizes, forget = [], segmenter._forget

    def watched(session, number):
        forget(session, number)
        sizes.append(len(session.processed_frames) + len(session.output_dict_per_obj[0]["non_cond_frame_outputs"]))

    monkeypatch.setattr(segmenter, "_forget", watched)
    masks = np.stack(list(segmenter.follow(pictures, Prompt(clicks=((30, 20),)))))
    assert masks.shape == (12, 40, 60) and 0 < masks[-1].mean() < 1 and sizes[5:] == [4] * 7
    monkeypatch.setattr(segmenter, "_forget", lambda *_: None)
    assert np.array_equal(list(segmenter.follow(pictures, Prompt(clicks=((30, 20),)))), masks)


def test_the_window_stays_close_to_a_small_object_and_finds_it_again(folder, monkeypatch):
    segmenter, widths = Segmenter(str(folder), "cpu", 64), []

    def what_is_white(session, number, picture, window, prompt):
        session.obj_id_to_idx(1)
        session.processed_frames = {}
        left, top, right, bottom = window.within(*picture.shape[:2])
        widths.append(right - left)
        mask = np.zeros(picture.shape[:2], bool)
        mask[top:bottom, left:right] = picture[top:bottom, left:right, 0] > 0
        return mask

    monkeypatch.setattr(segmenter, "_segment", what_is_white)
    places = [0, 20, 100, 110, *[900] * 6]  # a step, a leap over the window's edge, and one out of sight
    pictures = np.zeros((len(places), 500, 1000, 3), np.uint8)
    for picture, left in zip(pictures, places, strict=True):
        picture[200:240, left : left + 80] = 255
    masks = list(segmenter.follow(pictures, Prompt(box=(0, 200, 80, 240))))
    assert [box_of(masks[i]) for i in (0, 2, 9)] == [(0, 200, 80, 240), (100, 200, 180, 240), (900, 200, 980, 240)]
    assert widths[:4] == [160, 160, 160, 320] and not masks[4].any()


def test_what_is_missing_is_named(folder, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="give a folder that holds the model"):
        Segmenter(str(tmp_path), "cpu")
    other = shutil.copytree(folder, tmp_path / "other")
    settings = json.loads((other / "config.json").read_text())
    for change, words in (({"model_type": "detr"}, "not a SAM 2"), ({"num_maskmem": 9}, "do not fit")):
        (other / "config.json").write_text(json.dumps(settings | change))
        with pytest.raises(UserError, match=words):
            Segmenter(str(other), "cpu")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install"):
        Segmenter(str(folder), "cpu")
