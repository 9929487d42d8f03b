from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import default_collate

from common import parse_config
from tasks.depth.data.augment import AugmentConfig
from tasks.depth.data.dataset import DepthRange, DepthSet, ViewConfig
from tasks.depth.data.demo import write_scene
from tasks.depth.data.formats import read_scenes
from tasks.depth.data.records import ReadOptions
from tasks.depth.evaluation import robustness
from tasks.depth.geometry.warping import colour_errors, pixel_rays, warp
from tasks.depth.model import published, sweep
from tasks.depth.model.convnext import ConvNeXt
from tasks.depth.model.network import FusionDepth, ModelConfig, log_depths
from tasks.depth.model.published import DepthHead, PlaneScores, variance_volume
from tasks.depth.model.sweep import Matcher
from tasks.vision.images import read_values
from tests.depth.test_paper import SHRUNK
from train_depth import PRESETS, Config, LossConfig, compute_losses, count_pixels

SMALL = ModelConfig(backbone="tiny", planes=12, bins=8, widths=(16, 16, 16, 16), head_width=16)
DEEP = replace(SMALL, stages=4, match_stages=2, convs=2, exchange=True, shrink=1, plane_power=0)
PAPER = parse_config(Config, PRESETS, ["--preset", "paper", *SHRUNK]).model
# Each published part can be had without the others.
MODELS = {
    "quick": replace(SMALL, refine=True),
    "unrefined": SMALL,
    "deep": DEEP,
    "paper": PAPER,
    "one_way": replace(PAPER, exchange_back=False, batch_norm=False),
    "published_heads": replace(DEEP, heads="published"),
    "variance": replace(SMALL, cost="variance", surface_pooling=False, fusion="plain"),
    "top_down": replace(DEEP, contrast=False, backbone="convnext_toy"),
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scene")
    write_scene(folder, seed=3, frames=6, size=(48, 72))
    return read_scenes(folder, ReadOptions())


def make_batch(scenes, seeds=(0, 1), **views):
    data = DepthSet(scenes, ViewConfig(augment=AugmentConfig(noise_share=0), **views), DepthRange(0.5, 3, 10))
    return default_collate([data.sample(2, np.random.default_rng(seed)) for seed in seeds])


def total_loss(outputs, batch):
    return compute_losses(outputs, batch, count_pixels(batch), Config())["total"]


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_gets_a_gradient(scenes, name):
    torch.manual_seed(0)
    model, batch = FusionDepth(MODELS[name]), make_batch(scenes)
    for key, parameter in model.named_parameters():
        if key.endswith("layer_scale_parameter"):  # as in pretrained weights; a new ConvNeXt's blocks start silent
            parameter.data.fill_(1)
    total_loss(model(batch), batch).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.abs().max() > 1e-9] == []


@pytest.mark.parametrize(("name", "change"), [("quick", 0.01), ("deep", 0.01), ("one_way", 1e-4)])
def test_the_single_view_ignores_poses_and_sources(scenes, name, change):
    """Untrained, the published heads hardly heed the costs."""
    torch.manual_seed(0)
    model, batch = FusionDepth(MODELS[name]), make_batch(scenes)
    changed = {
        **batch,
        "images": batch["images"].clone(),
        "source_from_reference": batch["source_from_reference"].inverse(),
    }
    changed["images"][:, 1:] = torch.rand_like(changed["images"][:, 1:])
    before, after = model(batch), model(changed)
    assert torch.equal(before["single"], after["single"])
    assert torch.equal(before["single_confidence"], after["single_confidence"])
    assert not torch.allclose(before["multi"], after["multi"], rtol=change)


@pytest.mark.parametrize("cfg", [SMALL, PAPER], ids=["quick", "paper"])
def test_without_a_baseline_the_fused_depth_is_the_single_view(scenes, cfg):
    batch = make_batch(scenes)
    del batch["single_error"]
    batch["source_from_reference"][..., :3, 3] = 0
    outputs = FusionDepth(cfg)(batch)
    assert torch.equal(outputs["fused"], outputs["single"])


@pytest.mark.parametrize(("size", "sources"), [((45, 67), 1), ((16, 16), 3), ((30, 131), 7)])
@pytest.mark.parametrize(("name", "count"), [("quick", 1), ("deep", 2), ("paper", 1)])
def test_any_size_and_number_of_views(scenes, size, sources, name, count):
    outputs = FusionDepth(MODELS[name])(make_batch(scenes, range(count), size=size, sources=sources))
    assert outputs["fused"].shape == outputs["gate"].shape == (count, *size)
    assert outputs["fused"].isfinite().all()


def test_zoom_mirror_and_occluders_keep_depth_intrinsics_and_poses_consistent(scenes):
    batch = make_batch(scenes, seeds=range(16))

    def error(poses):
        return colour_errors(batch["images"], batch["depth"], batch["intrinsics"], poses).flatten(1).nanmedian(1).values

    poses = batch["source_from_reference"]
    assert {bool(x > 0) for x in poses[:, 0, 0, 3]} == {True, False}
    errors = colour_errors(batch["images"], batch["depth"], batch["intrinsics"], poses)
    assert errors[(batch["occluder"][:, None] > 0).expand_as(errors)].nanmedian() < 0.01
    assert (error(poses) < 0.5 * error(torch.eye(4).expand_as(poses))).all()


@pytest.mark.parametrize("name", ["quick", "deep", "paper"])
def test_no_tensor_is_made_on_the_wrong_device(scenes, name):
    batch = {key: value.to("meta") for key, value in make_batch(scenes).items()}
    with torch.device("meta"):
        model = FusionDepth(MODELS[name])
    autocast, torch.autocast = (
        torch.autocast,
        lambda _, **options: autocast("cpu", **options),
    )  # it does not know "meta"
    try:
        loss = total_loss(model(batch), batch)
    finally:
        torch.autocast = autocast
    assert loss.device.type == "meta"


def test_geometry_survives_fp16_at_driving_scale(scenes):
    torch.manual_seed(0)
    model, batch = FusionDepth(MODELS["quick"]), make_batch(scenes)
    for key in ("depth", "depth_range", "sweep_range"):
        batch[key] = batch[key] * 2e4  # past the largest fp16 number
    batch["source_from_reference"][..., :3, 3] *= 2e4
    exact = model(batch)["fused"]
    with torch.autocast("cpu", torch.float16):
        rounded = model(batch)["fused"]
    assert rounded.dtype == torch.float32
    assert (rounded / exact - 1).abs().mean() < 0.01


def test_the_matcher_compiles_without_gradients(scenes):
    batch, matcher = make_batch(scenes, seeds=[0]), Matcher([], 16)
    features, rays = torch.randn(1, 3, 16, 24, 36), pixel_rays(batch["intrinsics"][:, 0], (12, 18), stride=4)
    inputs = features[:, 0], features[:, 1:], rays, log_depths(batch["depth_range"], 4), batch
    with torch.no_grad():
        assert torch.equal(torch.compile(matcher, backend="eager")(*inputs)[0], matcher(*inputs)[0])


def test_a_plain_sample_is_the_frame_as_it_is(scenes):
    data = DepthSet(scenes, ViewConfig(), DepthRange(0.1, 3, 20))
    sample, (image, depth) = data.plain_sample(2), data.files(2)
    assert np.array_equal((255 * sample["images"][0]).round().permute(1, 2, 0), read_values(image))
    assert sample["depth"].numpy() == pytest.approx(read_values(depth) / 1000)
    assert (len(sample["images"]), sample["true_poses"], sample["occluder"].any()) == (3, True, False)
    model, batch = FusionDepth(SMALL), default_collate([sample])
    assert torch.equal(model(batch)["fused"], model.eval()(batch, for_losses=True)["fused"])


def test_each_loss_weight_counts_its_own_term(scenes):
    batch = make_batch([replace(scenes[0], sparse=True)])
    outputs, silent = FusionDepth(MODELS["quick"])(batch), dict.fromkeys(asdict(LossConfig()), 0.0)
    for term in silent:
        terms = compute_losses(outputs, batch, count_pixels(batch), Config(loss=LossConfig(**silent | {term: 2.0})))
        assert terms["total"] == 2 * terms[term] > 0
    assert Config(plane_weight=3, confidence_weight=4).loss == LossConfig(planes=3, confidence=4)


def test_r_rel_is_the_mean_plus_the_deviation(scenes):
    def score(data):
        error = {0: 0.1, None: 0.3}[data.pose_noise]
        return {"abs_rel": error, "single/abs_rel": 0.4, "multi/abs_rel": 3 * error - 0.2, "baseline/abs_rel": 0.5}

    scores, _ = robustness(score, DepthSet(scenes, ViewConfig(), DepthRange(0.5, 3, 10)), ["0", "identity"])
    assert [scores[name] for name in ("abs_rel", "r_rel", "multi/r_rel")] == pytest.approx([0.1, 0.3, 0.7])


def test_a_gpus_plain_cosine_is_the_cpus_hand_written_one(scenes, monkeypatch):
    batch, features = make_batch(scenes), torch.randn(2, 3, 16, 24, 36, requires_grad=True)
    rays, planes = pixel_rays(batch["intrinsics"][:, 0], (12, 18), stride=4), log_depths(batch["depth_range"], 4)

    def value_and_gradient():
        similarity, _ = Matcher([], 16)(features[:, 0], features[:, 1:], rays, planes, batch)
        return similarity, torch.autograd.grad(similarity.square().sum(), features)

    on_a_cpu = value_and_gradient()
    monkeypatch.setattr(sweep, "on_cpu", lambda tensor: False)
    monkeypatch.setattr(sweep, "Cosine", None)
    torch.testing.assert_close(value_and_gradient(), on_a_cpu)


def test_the_variance_volume_and_its_gradient_are_torchs(scenes):
    """Where a source's sample lies wholly inside it, or is unseen and so counts as 0."""
    batch, features = make_batch(scenes, seeds=[0], size=(16, 24)), torch.randn(1, 3, 12, 16, 24, requires_grad=True)
    rays, planes = pixel_rays(batch["intrinsics"][:, 0], (16, 24)), log_depths(batch["depth_range"], 5)
    framed = torch.nn.functional.pad(features[..., 1:-1, 1:-1], (1, 1, 1, 1))  # then all kinds of padding agree
    views = [framed[:, 0, :, None].expand(-1, -1, 5, -1, -1)]
    for view in (1, 2):
        cameras = batch["intrinsics"][:, view], batch["source_from_reference"][:, view - 1]
        warped, visible = warp(framed[:, view], planes.exp(), rays, *cameras)
        views.append(warped * visible[:, None])
    expected = torch.stack(views).var(0, correction=0)
    ours, seen = variance_volume(framed[:, 0], framed[:, 1:], rays, planes, batch, stride=1)
    assert 0 < seen.mean() < 1
    gradients = [torch.autograd.grad(x.square().sum(), features, retain_graph=True)[0] for x in (ours, expected)]
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients[0][..., 1:-1, 1:-1], gradients[1][..., 1:-1, 1:-1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [1, 4, 10])
def test_a_cpus_plane_scores_are_those_of_the_3d_convolutions(scenes, monkeypatch, count):
    torch.manual_seed(0)
    batch, features = make_batch(scenes), torch.randn(2, 3, 12, 12, 18, requires_grad=True)
    rays, planes = pixel_rays(batch["intrinsics"][:, 0], (12, 18), stride=4), log_depths(batch["depth_range"], count)
    scorer = PlaneScores(12)

    def values_and_gradients():
        scores, seen = scorer(features[:, 0], features[:, 1:], rays, planes, batch, 4)
        return scores, seen, torch.autograd.grad(scores.square().mean(), [features, *scorer.parameters()])

    on_a_cpu = values_and_gradients()
    monkeypatch.setattr(published, "on_cpu", lambda tensor: False)
    monkeypatch.setattr(published, "_plane_terms", None)
    torch.testing.assert_close(on_a_cpu, values_and_gradients(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_heads_folded_filters_give_what_its_layers_do_one_by_one(monkeypatch, batch_norm):
    torch.manual_seed(0)
    head, x = DepthHead(6, 16, 8, batch_norm), torch.randn(2, 6, 9, 11, requires_grad=True)
    bins = log_depths(torch.tensor([[1.0, 9.0], [2.0, 5.0]]), 8).exp()

    def values_and_gradients():
        maps = head(x, bins, (36, 44))
        return maps, torch.autograd.grad(maps.square().mean(), [x, *head.parameters()])

    def one_by_one(widen, layers, x, *others):
        return layers(torch.cat([widen(x), *others], 1))

    folded = values_and_gradients()
    monkeypatch.setattr(published, "_after_widening", one_by_one)
    torch.testing.assert_close(folded, values_and_gradients(), rtol=1e-4, atol=1e-6)


def test_the_variance_of_the_colours_is_least_at_the_true_depth(scenes):
    batch = default_collate([DepthSet(scenes, ViewConfig(), DepthRange(0.5, 3, 10)).plain_sample(2)])
    images, rays = batch["images"], pixel_rays(batch["intrinsics"][:, 0], (48, 72))
    guesses = (batch["depth"][:, None] * torch.tensor([0.7, 1, 1.5])[:, None, None]).log()
    variance, seen = variance_volume(images[:, 0], images[:, 1:], rays, guesses, batch, stride=1)
    near, true, far = variance.mean(1)[0][:, (seen[0] == 1).all(0)].mean(1)
    assert true < 0.5 * min(near, far)


def test_convnext_is_that_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ConvNextConfig(
        hidden_sizes=[8, 16, 32, 64], depths=[1, 1, 1, 1], layer_scale_init_value=0.5, initializer_range=0.2
    )
    theirs, ours = transformers.ConvNextForImageClassification(config).eval(), ConvNeXt(4, "convnext_toy")
    theirs.save_pretrained(tmp_path)
    ours.load_pretrained(str(tmp_path))
    images = torch.randn(2, 3, 45, 67)
    x = theirs.convnext.embeddings(torch.nn.functional.pad(images, (1, 2, 1, 2)))
    for stage, own in zip(theirs.convnext.encoder.stages, ours(images)[1:], strict=True):
        x = stage(x)
        torch.testing.assert_close(own, x, rtol=1e-4, atol=1e-4)
    # A stored run's optimizer knows its parameters by their order.
    names = [name.removeprefix("encoder.") for name, _ in theirs.convnext.named_parameters()][:-2]
    assert [name for name, _ in ours.named_parameters() if not name.startswith("detail.")] == names


def test_convnext_reads_timms_names(tmp_path):
    model = ConvNeXt(2, "convnext_toy", detail=False)
    block = ["conv_dw", "norm", "mlp.fc1", "mlp.fc2"]
    layers = ["stem.0", "stem.1", *(f"stages.0.blocks.0.{name}" for name in block)]
    layers += ["stages.1.downsample.0", "stages.1.downsample.1", *(f"stages.1.blocks.0.{name}" for name in block)]
    names = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    names.insert(4, "stages.0.blocks.0.gamma")
    names.insert(17, "stages.1.blocks.0.gamma")
    stored = {name: torch.randn_like(own) for name, own in zip(names, model.parameters(), strict=True)}
    save_file(stored | {"head.norm.weight": torch.ones(3)}, tmp_path / "timm.safetensors")
    model.load_pretrained(str(tmp_path / "timm.safetensors"))
    assert all(map(torch.equal, model.parameters(), stored.values()))
