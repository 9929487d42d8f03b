"""What keeps a score fair: the gap before a held-out tail, PCK on that tail, and the warning about other animals."""

import json
import logging
from dataclasses import replace

import pytest
import torch

from common import config_from
from tasks.reconstruction.data.dataset import ClipConfig, all_frames
from tasks.reconstruction.data.features import Extractor, FeatureSpace
from tasks.reconstruction.data.splits import Reader
from tasks.reconstruction.evaluation import pck_pairs, score_clip
from tasks.reconstruction.predict.novelty import UNLIKE, novelty
from tasks.reconstruction.predict.predictor import Predictor
from tests.cli import ROOT
from tests.reconstruction.tiny import write_video

STORED = ROOT / "tests/format_1/half_finished/reconstruction"


def numbers(frames):
    return [frame.number for frame in frames]


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """20 frames, each with one keypoint on the trunk. In the last four it is at the other end."""
    folder = write_video(tmp_path_factory.mktemp("scores") / "walk", 20)
    entries = [
        {"image_path": f"walk/{i}.png", "joints": [[23, 16 if i < 16 else 42]], "visibility": [1]} for i in range(20)
    ]
    (folder / "keypoints").mkdir()
    (folder / "keypoints/walk.json").write_text(json.dumps(entries))
    return folder


def test_the_gap_comes_from_the_training_side_and_a_released_run_has_none(walk):
    for cfg, trained in ((ClipConfig(), 15), (ClipConfig(held_out_gap=0.15), 13), (config_from(ClipConfig, {}), 16)):
        (train,), sets = Reader(cfg, lazy=True).split([walk], {})
        (tail,) = sets["val"].clips
        assert numbers(train.frames) == list(range(trained)) and numbers(tail.frames) == [16, 17, 18, 19]
        assert numbers(sets["val"].keypoint_frames(tail)) == list(range(20))
        assert ("no gap" in sets["val"].rule) == (trained == 16)


def test_pck_is_also_given_within_the_tail_and_into_it_whichever_frames_are_sampled(walk):
    data = Reader(ClipConfig(), lazy=True).split([walk], {})[1]["val"]
    data.keep([2], "")
    (clip,) = data.clips
    pairs = pck_pairs(data, clip, data.keypoint_frames(clip))
    assert pairs["pck_held_out"].nonzero().unique().tolist() == [16, 17, 18, 19]
    assert pairs["pck_to_held_out"].any(1).nonzero().flatten().tolist() == list(range(15))

    reconstructor = Predictor.load(STORED / "finished/model.safetensors", "cpu").reconstructor
    with torch.no_grad():
        scores = {name: hits for part in score_clip(reconstructor, data, clip, None) for name, hits in part.items()}
    assert [len(scores[name]) for name in ("pck", "pck_held_out", "pck_to_held_out")] == [20 * 19, 4 * 3, 15 * 4]
    assert scores["baseline/pck_held_out"].all() and not scores["baseline/pck_to_held_out"].any()


def test_an_animal_of_another_kind_is_novel_and_other_frames_of_a_known_one_are_not(tmp_path):
    def frames(name, **looks):
        return all_frames(Reader(ClipConfig()).clips([write_video(tmp_path / name, 6, **looks)]))

    tan, blue, green = frames("tan"), frames("blue", color=(90, 120, 220)), frames("green", color=(0, 255, 0))
    extractor = Extractor.of("color", "tiny", "none", 32, "cpu")
    one, two = FeatureSpace.fit(extractor, tan[:3]), FeatureSpace.fit(extractor, tan[:3] + blue[:3])
    assert novelty(one, tan[3:]) < UNLIKE < novelty(one, blue)
    assert max(novelty(two, tan[3:]), novelty(two, blue[3:])) < UNLIKE < novelty(two, green)
    mostly_tan = FeatureSpace.fit(extractor, [*tan, *tan, blue[0], blue[1]])  # a rare species is still a known one
    assert novelty(mostly_tan, blue[3:]) < UNLIKE < novelty(replace(mostly_tan, reach=0), blue[3:])


def test_the_predictor_warns_of_it(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("quartet"), "propagate", True)
    predictor = Predictor.load(STORED / "finished/model.safetensors", "cpu")
    assert predictor(write_video(tmp_path / "tan", 2)).novelty < UNLIKE and "unlike" not in caplog.text
    assert predictor(write_video(tmp_path / "green", 2, color=(0, 255, 0))).novelty > UNLIKE
    assert "The animal in green is unlike those" in caplog.text
