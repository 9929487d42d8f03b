"""What both networks have: their options, the backbone, the heads, and the way from an estimate to a posed body."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from common import UserError
from tasks.hmr.batch import Outputs
from tasks.hmr.geometry.body import BETAS, Body
from tasks.hmr.geometry.camera import project
from tasks.hmr.geometry.joints import COCO, QUERIED, SKELETON
from tasks.hmr.geometry.poses import PosePrior
from tasks.vision.adapter import Architecture
from tasks.vision.backbones import imagenet_normalise, make_backbone
from tasks.vision.norms import Statistics
from tasks.vision.rotations import matrix_from_6d

SUPERVISED_TERMS = ("located", "located_fit", "pose", "shape", "keypoints", "joints")
# An estimate is one vector: 6D rotations, betas, the camera, and the place of each queried joint in the volume.
PARTS = (6 * len(SKELETON), BETAS, 3, 3 * len(QUERIED))


@dataclass
class ModelConfig:
    """The network."""

    crop_size: int = 96
    """Side of a person's crop in pixels."""
    backbone: str = "resnet18"
    """resnet18, resnet34, resnet50, resnet101, `tiny` (never pretrained), or a transformers hub name or folder."""
    stages: int = 3
    """Backbone stages in use; 3 give features at a stride of 16, and 4 at 32."""
    frozen_stages: int = 3
    """Stages of a pretrained backbone that keep their weights, along with the stem. 0 trains all of it."""
    guide_stage: int = 3
    """The backbone stage after which the guide's heatmaps join the image: 0 is the stem. At most the last."""
    width: int = 64
    """Channels of the transformers."""
    heads: int = 2
    """Attention heads."""
    expansion: int = 2
    """Width of the feed-forward layers, in multiples of `width`."""
    depth_bins: int = 4
    """Slices of the feature volume along the depth."""
    encoder_layers: int = 1
    """Layers over the 2D tokens, and as many over the volume."""
    decoder_layers: int = 2
    """Fusion layers. Each refines the estimate, and all but the first see the volume."""
    guide_width: int = 256
    """Channels of the network that makes the first estimate from the 2D pose. `jotr` has none."""
    dropout: float = 0.0
    """Dropout in the transformers."""
    freeze_backbone: bool = False
    """Keep all of the backbone's weights, whatever frozen_stages says."""
    network: Literal["spotter", "jotr"] = "spotter"
    """`jotr` is the published network. `spotter` adds its own 2D pose and a first estimate, and learns in minutes."""
    statistics: Statistics = "frozen"
    """Of a built-in backbone's normalisation in training: the stored ones, or the batch's on all ranks or on each."""
    normalise_colours: bool = True
    """Apply ImageNet's mean and deviation. Turn it off for backbone weights that were trained on plain 0..1."""

    @property
    def stride(self) -> int:
        """Pixels of the crop in one cell of the last stage's features."""
        return 2 << self.stages

    def validate(self) -> None:
        sizes = (self.crop_size, self.width, self.heads, self.expansion, self.depth_bins, self.guide_width)
        if min(sizes) < 1 or self.decoder_layers < 1 or self.width % self.heads or not 0 <= self.dropout < 1:
            raise UserError("Model sizes must be positive, heads must divide width, and dropout must be in 0..1.")
        if not 1 <= self.stages <= 4 or min(self.guide_stage, self.frozen_stages, self.encoder_layers) < 0:
            raise UserError("--model.stages must be 1 to 4, and the other stages and layers at least 0.")
        if self.crop_size % self.stride:
            raise UserError(f"--model.crop_size must be a multiple of the backbone's stride, {self.stride}.")


class Refinement(nn.Module):
    """Reads the decoder's tokens (pose, shape, camera, then the joints) and adds to the estimate so far."""

    def __init__(self, width: int, normalise: bool = True) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width) if normalise else nn.Identity()
        self.heads = nn.ModuleList(quiet(nn.Linear(width + size, size)) for size in (*PARTS[:3], 3))

    def forward(self, tokens: Tensor, estimate: Tensor) -> Tensor:
        own_tokens = self.norm(tokens).split([1, 1, 1, len(QUERIED)], 1)
        steps = []
        for head, token, part in zip(self.heads, own_tokens, estimate.split(PARTS, 1), strict=True):
            steps.append(head(torch.cat([token, part.view(*token.shape[:2], -1)], -1)))
        return estimate + torch.cat([step.flatten(1) for step in steps], 1)


def quiet(layer: nn.Linear) -> nn.Linear:
    """Start a head near zero, so that training begins at the mean pose."""
    nn.init.normal_(layer.weight, std=1e-3)
    nn.init.zeros_(layer.bias)
    return layer


class Network(nn.Module):
    """Crops, boxes and guides in; the pose, shape and place of one body each out."""

    name: ClassVar[str]  # in --model.network
    volume: Any  # its `weights(points)` say how much of each voxel is read at each point
    mean_keypoints: Tensor
    close_up = 0  # the side of the crops that its pose finder needs, if it has one

    def __init__(self, cfg: ModelConfig, body: Body, architecture: Architecture | None = None) -> None:
        """`architecture` is a hub backbone's, as trained weights carry it."""
        super().__init__()
        if cfg.network != self.name:
            raise UserError(f"For --model.network {cfg.network}, build the model with: make_network(cfg.model, body)")
        self.cfg, self.body, self.guide_stage = cfg, body, min(cfg.guide_stage, cfg.stages)
        self.backbone = make_backbone(cfg.backbone, cfg.stages, architecture=architecture, statistics=cfg.statistics)
        if cfg.freeze_backbone:
            self.backbone.freeze()
        self.loss_deviations = nn.Parameter(torch.ones(len(SUPERVISED_TERMS)))
        self.prior = PosePrior()
        self.register_buffer("mean_keypoints", torch.zeros(len(COCO), 2))  # in the unit box: the 2D baseline

    def freeze_early_stages(self) -> None:
        self.backbone.freeze(None if self.cfg.freeze_backbone else self.cfg.frozen_stages)

    def normalised(self, image: Tensor) -> Tensor:
        return imagenet_normalise(image) if self.cfg.normalise_colours else image

    def guide_size(self, image: Tensor) -> int:
        """The side of the features that the guide joins. The stem's output is pooled to the first stage's size."""
        return image.shape[-1] // (2 << max(self.guide_stage, 1))

    def mean_pose(self) -> Tensor:
        """(24, 6): the prior's mean, upright and facing the camera."""
        axes = torch.eye(3, device=self.prior.mean.device)
        return torch.cat([axes[0], -axes[1], self.prior.mean]).view(-1, 6)

    def pose_and_project(self, bends: Tensor, betas: Tensor, camera: Tensor, focal: Tensor) -> tuple[Tensor, ...]:
        """The rotations, joints and keypoints. `bends` (B, 24 * 6) are added to the mean pose."""
        # This needs float32: bf16 holds a distance of 10 m only to 6 cm.
        with torch.autocast(bends.device.type, enabled=False):
            rotations = matrix_from_6d(self.mean_pose() + bends.unflatten(1, (-1, 6)))
            joints = self.body.joints(rotations, betas)
            return rotations, joints, project(joints, camera, focal)

    def outputs(
        self, bends: Tensor, betas: Tensor, camera: Tensor, focal: Tensor, located: Tensor, volume: Tensor
    ) -> Outputs:
        rotations, joints, keypoints = self.pose_and_project(bends, betas, camera, focal)
        return {
            "rotations": rotations,
            "betas": betas,
            "camera": camera,
            "joints": joints,
            "keypoints": keypoints,
            "located": located,
            "volume": volume,
            "loss_variances": self.loss_deviations.square(),
        }
