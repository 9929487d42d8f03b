"""Which end is the front, and how many legs a species has."""

import logging

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import train_reconstruction as script
from common import UserError
from common.options import parse_config
from tasks.reconstruction import losses
from tasks.reconstruction.data.facing import motion
from tasks.reconstruction.model.network import AnimalModel, ModelConfig, Stage
from tasks.reconstruction.predict.gltf import write_glb
from tests.glb import Player
from tests.reconstruction.tiny import TINY_MODEL


def film(folder, speed=0, pan=0, legs=True, coat=(200, 120, 40), mirror=False):
    """An animal with a dark head on the right, and a bushy tail that overhangs its feet more than the head does."""
    ground = np.random.default_rng(0).integers(40, 200, (24, 120, 3), np.uint8).repeat(3, 0).repeat(3, 1)
    for name in ("frames", "masks"):
        (folder / name).mkdir(parents=True)
    for i in range(12):
        left = 100 + pan * i
        image, mask = Image.fromarray(ground[:, left : left + 160]), Image.new("L", (160, 72))
        x = 45 + (speed - pan) * i
        for canvas, fur, head in ((image, coat, (20, 20, 20)), (mask, 255, 255)):
            pen = ImageDraw.Draw(canvas)
            pen.ellipse((x, 22, x + 40, 40), fur)
            pen.line((x + 4, 30, x - 22, 24), fur, 8)
            pen.ellipse((x + 34, 22, x + 46, 34), head)
            for hip in (8, 14, 28, 33) if legs else ():
                pen.line((x + hip, 34, x + hip, 56), fur, 3)
        for name, picture in (("frames", image), ("masks", mask)):
            (picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror else picture).save(folder / name / f"{i}.png")
    return folder


def load(data, *flags):
    flags = ["--data", data, "--output_dir", data.parent / "run", *TINY_MODEL, *flags]
    cfg = parse_config(script.Config, {}, list(map(str, flags)))
    sets, _, _, facts = script.load_data(cfg, "cpu")
    return cfg, sets, facts


@pytest.mark.parametrize("pan", [0, 2, 4], ids=["tripod", "following", "overtaking"])
def test_motion_is_measured_against_the_ground(tmp_path, pan):
    frames = load(film(tmp_path / "a", speed=2, pan=pan))[1][0].clips[0].frames
    assert motion(frames[0], frames[2]) * frames[0].box.side == pytest.approx([2, 0], abs=0.3)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(
    ("speed", "flags", "cue", "side"),
    [(2, (), "motion", 1), (0, (), "outline", -1), (0, ("--clips.facing",), "--clips.facing", 1)],
)
def test_motion_or_the_user_overrules_a_misleading_outline(tmp_path, speed, flags, cue, side, mirror):
    flags = (*flags, "left" if mirror else "right") if flags else ()
    _, (data,), facts = load(film(tmp_path / "a", speed, pan=speed, mirror=mirror), *flags)
    assert facts["anatomy"][0]["front_from"] == cue
    assert (data.sample(3, None)["facing"] * side * (-1 if mirror else 1) > 0.5).all()


def test_a_mirrored_sample_faces_the_other_way(tmp_path):
    _, (data,), _ = load(film(tmp_path / "a", speed=2), "--model.viewpoint", "hypotheses")
    plain = data.sample(0, None)
    samples = [data.sample(0, np.random.default_rng(seed)) for seed in range(8)]
    sides = {(np.array_equal(sample["mask"], plain["mask"]), bool(sample["facing"][0] > 0)) for sample in samples}
    assert sides == {(True, True), (False, False)}


@pytest.mark.parametrize("side", [1, -1])
def test_the_search_and_the_loss_turn_the_head_to_the_front(tmp_path, side):
    cfg, (data,), facts = load(film(tmp_path / "a", speed=2, mirror=side < 0))
    batch = script.flatten_windows({key: torch.from_numpy(value)[None] for key, value in data.sample(0, None).items()})
    out = script.make_model(cfg, facts)(batch, Stage(search=True), 2)
    assert (out["view"][:, 1].sin() * side > 0.5).all()
    assert losses.facing_loss(out, batch) == 0 < losses.facing_loss({"view": -out["view"]}, batch)


def test_each_species_has_its_own_legs_in_the_mesh_and_in_the_file(tmp_path, caplog):
    film(tmp_path / "zoo/fox/a")
    film(tmp_path / "zoo/hen/a", coat=(240, 240, 240))
    film(tmp_path / "zoo/seal/a", legs=False, coat=(60, 80, 220))
    with caplog.at_level(logging.INFO, "quartet"):
        cfg, sets, facts = load(tmp_path / "zoo", "--clips.legs", "hen=2", "--model.fine_cell", 0.15)
    assert "Legs: 4 for fox; 2 for hen; 0 for seal" in caplog.text
    model = script.make_model(cfg, facts)
    for data, ends in zip(sets, ({"front", "back"}, {"back"}, set()), strict=True):
        shape = model.rest_shape(torch.from_numpy(data.descriptors), Stage())
        feet = shape.vertices[shape.vertices[:, 1] < -1]
        assert {"front" if z > 0 else "back" for z in feet[:, 2]} == ends
        pose, _ = model.estimate_pose(model.encode(torch.rand(1, 4, 16, 16)), shape, None, Stage())
        write_glb(tmp_path / "a.glb", shape, pose, torch.rand(len(shape.vertices), 3), torch.zeros(1))
        player = Player(tmp_path / "a.glb")
        names = [node["name"] for node in player.gltf["nodes"]]
        assert {name.split("_")[1] for name in names if name.startswith("leg_")} == ends
        assert player.vertices_at(0)["a"] == pytest.approx(shape.posed(pose)[0].detach().numpy(), abs=1e-4)


@pytest.mark.parametrize(("word", "message"), [("3", "0, 2 or 4"), ("a=many", "0, 2 or 4"), ("cat=2", "species are a")])
def test_wrong_leg_counts_are_named(tmp_path, word, message):
    with pytest.raises(UserError, match=message):
        load(film(tmp_path / "a"), "--clips.legs", word)


def test_the_bones_lie_in_the_parts_that_they_are_named_after():
    model = AnimalModel(ModelConfig(backbone="tiny", width=8, fine_cell=0.08, body_plan=True), 3, 1, continuous=True)
    shape = model.rest_shape(torch.empty(0), Stage())
    x, y, z = shape.vertices.T

    def bone_at(score):
        return shape.skeleton.names[shape.skeleton.weights[score.argmax()].argmax()]

    assert (bone_at(z), bone_at(-z)) == ("head", "tail_2")
    assert bone_at(x - 3 * y + z / 4) == "leg_front_left_2"  # facing +z with y up, its left is +x
    assert bone_at(-x - 3 * y - z / 4) == "leg_back_right_2"


def test_one_animal_can_lean_and_a_collection_stays_symmetric():
    cfg = ModelConfig(backbone="tiny", width=8, fine_cell=0.2, asymmetry=True)
    model, collection = (AnimalModel(cfg, 3, 1, continuous) for continuous in (True, False))
    before = model.rest_shape(torch.empty(0), Stage()).vertices
    model.fields["lean"].output.bias.data[0] = 0.5
    shape = model.rest_shape(torch.empty(0), Stage())
    assert (shape.vertices - before)[:, 0].min() > 0.1  # both flanks go the same way
    torch.testing.assert_close(shape.symmetric, before)
    collection.load_state_dict(model.state_dict())  # as --continue_from does, with more videos
    assert torch.equal(collection.rest_shape(torch.empty(0), Stage()).vertices, before)


def test_a_given_side_is_not_applied_to_photos_and_is_refused_if_videos_disagree(tmp_path):
    flags = ("--clips.facing", "right", "--aux_data", film(tmp_path / "photos"))
    facts = load(film(tmp_path / "zoo/a"), *flags)[2]
    assert [anatomy["front_from"] for anatomy in facts["anatomy"]] == ["--clips.facing", "outline"]
    film(tmp_path / "zoo/b", mirror=True)
    with pytest.raises(UserError, match="do not all begin with the same end"):
        load(tmp_path / "zoo", *flags)


@pytest.mark.parametrize("flags", [("--model.no_body_plan",), ("--model.legs", 0)])
def test_leg_counts_that_the_model_cannot_have_are_refused(tmp_path, flags):
    with pytest.raises(UserError, match="needs a body plan with legs"):
        load(film(tmp_path / "a"), "--clips.legs", 2, *flags)


def test_a_fork_that_leaves_the_anatomy_out_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "settle_anatomy", lambda *_: None)
    with pytest.raises(UserError, match="Call settle_anatomy"):
        load(film(tmp_path / "a"))
