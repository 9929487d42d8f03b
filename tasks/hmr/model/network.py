"""The default network, after JOTR (Li et al., ICCV 2023): 2D features are lifted to a volume, and both are fused.

    image, guide -> backbone -> 2D tokens ---------------------+
                        |    -> volume -- sampled at joints ---+-> decoder layers, each refining the estimate
                     spotter -> 2D pose, guide -> first estimate and queries

The spotter and the first estimate are additions. They let a run of minutes learn what the original inherits from
a pose-pretrained backbone and days of training. jotr.py has the network as it was published.

On real data two frozen parts join it: the pose finder (finder.py) guides people who come without a guide, and the
lifter (lifter.py) gives the first estimate most of its value. Outside training, such a model also looks at the
mirrored crop, and answers with the mean of the two bodies.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import UserError
from tasks.hmr.batch import Batch, Outputs
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.guide import heatmaps, is_blank
from tasks.hmr.geometry.joints import COCO, MIRRORED, MIRRORED_GUIDE, QUERIED, SKELETON, pick
from tasks.hmr.model.base import PARTS, ModelConfig, Network, Refinement, quiet
from tasks.hmr.model.base import SUPERVISED_TERMS as SUPERVISED_TERMS
from tasks.hmr.model.finder import Finder, FinderFacts, close_up_size
from tasks.hmr.model.jotr import Jotr
from tasks.hmr.model.layers import DecoderLayer, FeedForward, PositionCode, cell_centres, encoder
from tasks.hmr.model.lifter import Lifter
from tasks.vision.adapter import Architecture
from tasks.vision.devices import constant
from tasks.vision.rotations import matrix_to_6d

GUIDE_CLUES = 6 * len(COCO) + 3  # see `_guide_clues`
TYPICAL_SPREAD = 0.3  # of the spotter's maps, in crop units
FLIP_X = (-1.0, 1.0, 1.0)


class Spotter(nn.Module):
    """Finds the 2D pose of the person in the box from image features: a stand-in for a missing or wrong guide."""

    cells: Tensor

    def __init__(self, channels: int, width: int, side: int) -> None:
        super().__init__()
        self.register_buffer("cells", cell_centres(side, side), persistent=False)
        self.features = nn.Linear(channels, width)
        self.position = PositionCode(4, width, octaves=3)
        self.local = nn.Conv2d(width, width, 3, padding=1)
        self.context = encoder(1, width, 2, 2, 0.0)
        self.head = nn.Linear(width, len(COCO), bias=False)

    def forward(self, features: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, N, C) -> log-probabilities of the cells (B, 17, N), and (B, 17, 3) of x, y and spread."""
        cells, box = torch.broadcast_tensors(self.cells, box[:, None] / 2)
        tokens = self.features(features) + self.position(torch.cat([cells, box], -1))
        side = round(len(self.cells) ** 0.5)
        tokens = tokens + self.local(tokens.relu().mT.unflatten(2, (side, side))).flatten(2).mT
        log_probabilities = self.head(self.context(tokens)).mT.float().log_softmax(-1)
        probabilities = log_probabilities.detach().exp()[..., None]
        points = (probabilities * self.cells).sum(2)
        spread = (probabilities * (self.cells - points[:, :, None]).square()).sum((2, 3)).sqrt()
        return log_probabilities, torch.cat([points, spread[..., None]], -1)


class Volume(nn.Module):
    """Lifts 2D features to a volume over the crop and the depths around the pelvis, all in -1..1."""

    voxels: Tensor
    counts: Tensor

    def __init__(self, channels: int, side: int, cfg: ModelConfig) -> None:
        super().__init__()
        self.register_buffer("voxels", cell_centres(cfg.depth_bins, side, side), persistent=False)
        self.register_buffer("counts", torch.tensor([side, side, cfg.depth_bins]), persistent=False)
        self.log_depth_power = nn.Parameter(torch.zeros(()))  # learns to space the slices unevenly
        self.lift = nn.Linear(channels, cfg.depth_bins * cfg.width)
        self.position = PositionCode(3, cfg.width)
        self.encoder = encoder(cfg.encoder_layers, cfg.width, cfg.heads, cfg.expansion, cfg.dropout)

    def forward(self, features: Tensor) -> Tensor:
        """(B, y * x, C) -> (B, depth * y * x, width)."""
        slices = self.lift(features).chunk(len(self.voxels) // features.shape[1], -1)
        return self.encoder(torch.cat(slices, 1) + self.position(_bend_depth(self.voxels, -self.log_depth_power)))

    def weights(self, points: Tensor) -> Tensor:
        """Trilinear weights (B, J, voxels) of points (B, J, 3). Every look into the volume goes through here."""
        limit = 1 - 1 / self.counts
        points = _bend_depth(points, self.log_depth_power).clamp(-limit, limit)
        x, y, z = (1 - (points[..., None] - self.voxels.T).abs() * self.counts[:, None] / 2).relu().unbind(-2)
        return x * y * z


def _bend_depth(points: Tensor, log_power: Tensor) -> Tensor:
    """Raise the depth, as a share of its range, to a power."""
    share = ((points[..., 2:] + 1) / 2).clamp(1e-3, 1)
    return torch.cat([points[..., :2], 2 * share ** log_power.clamp(-3, 3).exp() - 1], -1)


def _guide_clues(guide: Tensor, batch: Batch, spotted: Tensor) -> Tensor:
    """(B, GUIDE_CLUES): all that is known of the 2D pose, each part shifted and scaled to about -1..1."""
    points = torch.where(guide[..., 2:] > 0, guide[..., :2], spotted[..., :2])
    # Where the spotter is sure and disagrees, the guide may be wrong.
    doubts = torch.cat([spotted[..., :2] - points, spotted[..., 2:] - TYPICAL_SPREAD], -1)
    is_given = guide[..., 2] - 0.5
    clues = [4 * points, is_given, 2 * doubts, batch["box"] - 1, 1 / batch["focal"][:, None]]
    return torch.cat([clue.flatten(1) for clue in clues], 1)


class MeshNet(Network):
    name = "spotter"

    def __init__(
        self, cfg: ModelConfig, body: Body, architecture: Architecture | None = None, finder: FinderFacts | None = None
    ) -> None:
        super().__init__(cfg, body, architecture)
        channels, width, side = self.backbone.channels[-1], cfg.width, cfg.crop_size // cfg.stride
        self.guide_conv = nn.Conv2d(len(COCO), self.backbone.channels[self.guide_stage], 3, padding=1)
        self.feature_norm = nn.LayerNorm(channels, elementwise_affine=False)
        self.spotter = Spotter(channels, width, side)
        self.guide_encoder = nn.Sequential(
            nn.Linear(GUIDE_CLUES, cfg.guide_width),
            *(FeedForward(cfg.guide_width, 2) for _ in range(3)),
            nn.LayerNorm(cfg.guide_width),
        )
        self.first_estimate = quiet(nn.Linear(cfg.guide_width, sum(PARTS)))
        self.queries = nn.Linear(cfg.guide_width, (3 + len(QUERIED)) * width)

        self.to_tokens = nn.Linear(channels, width)
        self.token_position, self.joint_position = PositionCode(2, width), PositionCode(3, width)
        self.token_encoder = encoder(cfg.encoder_layers, width, cfg.heads, cfg.expansion, cfg.dropout)
        self.volume = Volume(channels, side, cfg)
        layers = range(cfg.decoder_layers)
        self.decoder = nn.ModuleList(DecoderLayer(width, cfg.heads, cfg.expansion, cfg.dropout) for _ in layers)
        self.refinements = nn.ModuleList(Refinement(width) for _ in layers)
        self.lifter = Lifter(cfg.guide_width) if finder else None
        self.finder = Finder(finder) if finder else None
        self.close_up = close_up_size(finder)

    def forward(self, batch: Batch) -> Outputs:
        found = self.find(batch)
        if found is None:
            return self.look(batch["image"], batch["guide"], batch)
        guide = batch["guide"] + found
        outputs = self.look(batch["image"], guide, batch)
        in_mirror = self.look(batch["image"].flip(-1), pick(guide, MIRRORED_GUIDE) * constant(FLIP_X, guide), batch)
        return outputs | self._between(outputs, in_mirror, batch["focal"]) | {"found": found}

    def look(self, image: Tensor, guide: Tensor, batch: Batch) -> Outputs:
        # A first estimate, and the decoder's queries, come from the 2D pose alone: the guide's, or else the spotter's.
        seen, guided = self.encode(image, guide)
        spots, spotted = self.spotter(seen, batch["box"])
        state = self.guide_encoder(_guide_clues(guide, batch, spotted))
        if self.lifter is None:
            estimate = self.first_estimate(state).float()
        else:
            lifted, features = self.lifter(guide, batch["box"], batch["focal"])
            state = state + features
            estimate = self.first_estimate(state).float() + F.pad(lifted, (0, PARTS[-1]))
        queries = self.queries(state).unflatten(1, (-1, self.cfg.width))

        # Each decoder layer looks at the image, and from the second on also at the volume around the joints so far.
        tokens = self.token_encoder(self.to_tokens(guided) + self.token_position(self.spotter.cells))
        volume = self.volume(guided)
        memory = tokens
        for layer, refine in zip(self.decoder, self.refinements, strict=True):
            queries = layer(queries, memory)
            estimate = refine(queries, estimate)
            located = estimate[:, -PARTS[-1] :].unflatten(1, (-1, 3)).tanh()
            joint_features = self.volume.weights(located) @ volume
            memory = torch.cat([tokens, joint_features + self.joint_position(located)], 1)

        bends, betas, camera, _ = estimate.split(PARTS, 1)
        outputs = self.outputs(bends, betas, camera, batch["focal"], located, volume)
        outputs["spots"] = spots
        return outputs

    def _between(self, outputs: Outputs, in_mirror: Outputs, focal: Tensor) -> Outputs:
        """The mean of a body and of the one seen in a mirror. Their errors differ, and partly cancel."""
        flip = constant(FLIP_X, focal)
        rotations = (
            outputs["rotations"] + pick(in_mirror["rotations"], MIRRORED[: len(SKELETON)]) * flip * flip[:, None]
        )
        bends = (matrix_to_6d(rotations / 2) - self.mean_pose()).flatten(1)
        betas, camera = outputs["betas"] + in_mirror["betas"], outputs["camera"] + in_mirror["camera"] * flip
        return self.outputs(bends, betas / 2, camera / 2, focal, outputs["located"], outputs["volume"])

    def find(self, batch: Batch) -> Tensor | None:
        """The finder's poses of the people without a guide, and zeros for the others. Training only imitates it."""
        if self.finder is None or self.training:
            return None
        found, rows = torch.zeros_like(batch["guide"]), is_blank(batch["guide"]).nonzero()[:, 0]
        if not len(rows):
            return found
        if "close_up" not in batch:
            raise UserError("The pose finder needs sharper crops. Give the Reader close_up=model.close_up.")
        return found.index_copy(0, rows, self.finder(batch["close_up"][rows], batch["box"][rows]))

    def encode(self, image: Tensor, guide: Tensor) -> tuple[Tensor, Tensor]:
        """The last stage's features (B, y * x, C), before and after a guide that joins at that stage."""
        marks = self.guide_conv(heatmaps(guide, self.guide_size(image)))
        seen = self.backbone(self.normalised(image), guides={self.guide_stage: marks})[-1]
        guided = seen + marks if self.guide_stage == self.cfg.stages else seen
        return self.feature_norm(seen.flatten(2).mT), self.feature_norm(guided.flatten(2).mT)


def make_network(cfg: ModelConfig, body: Body, architecture: Architecture | None = None) -> Network:
    """The network that --model.network names."""
    return (Jotr if cfg.network == "jotr" else MeshNet)(cfg, body, architecture)


def network_from_facts(cfg: ModelConfig, body: Body, facts: Mapping[str, Any]) -> Network:
    """The same, with the hub backbone and the pose finder that a run's `facts` describe, if any."""
    if "finder" in facts and cfg.network == MeshNet.name:
        return MeshNet(cfg, body, facts.get("backbone"), facts["finder"])
    return make_network(cfg, body, facts.get("backbone"))
