"""The network's options. The defaults suit ten minutes on a CPU; docs/depth.md sets them beside the paper's."""

from dataclasses import dataclass
from typing import Literal

from common import added


@dataclass
class ModelConfig:
    backbone: str = "resnet18"
    """The encoder: tiny, resnet18, 34, 50 or 101, convnext_tiny or _tiny_22k, or a transformers hub name or folder."""
    stages: int = 3
    """Encoder stages that the reference view passes."""
    shrink: int = 2
    """The encoder sees the images smaller by this factor."""
    match_stages: int = 0
    """Encoder stages that add to the matching features. With 0 they come from the images' texture alone."""
    match_channels: int = 16
    """Length of a matching feature."""
    planes: int = 48
    """Depth hypotheses of the sweep."""
    plane_power: float = 0.5
    """Their spacing: 0 is even in log depth, as published, and 1 in disparity, which resolves near things best."""
    bins: int = 64
    """Depth bins of the single-view head, or of both published heads."""
    widths: tuple[int, int, int, int] = (32, 48, 64, 96)
    """Decoder channels at strides 4, 8, 16 and 32."""
    convs: int = 1
    """Convolutions per decoder level of the light heads."""
    head_width: int = 32
    """Features from which each branch reads its depth."""
    exchange: bool = False
    """Let the multi-view branch read the single view's features and vote on planes. It pays with much data."""
    eval_zoom: float = 1.5
    """Outside training, sweep images enlarged by this factor, for a finer cost volume. Needs match_stages 0."""
    eval_near_bias: float = 0.0
    """Outside training, light heads weigh each plane by depth ** -this. That flatters abs_rel, and fattens things."""
    freeze_backbone: bool = False
    """Keep the encoder's pretrained weights as they are."""
    contrast: bool = True
    """Match hand-made local contrast. Without, as published: a top-down path over `match_stages` encoder stages."""
    cost: Literal["cosine", "variance"] = "cosine"
    """How views are compared. As published: each channel's variance, and two 3D convolutions."""
    heads: Literal["light", "published"] = "light"
    """`light` pools the costs and reads depth off the planes. `published` gives both branches a U-Net and bins."""
    surface_pooling: bool = True
    """Light heads also pool the costs along surfaces."""
    exchange_back: bool = False
    """The single view reads the multi-view features, as published, so bad poses can reach it. Needs published heads."""
    batch_norm: bool = False
    """Batch statistics in the top-down path and the published heads. They depend on how the batch is split."""
    fusion: Literal["cues", "plain"] = "cues"
    """`plain` is the paper's: it reads depths, confidences and the warping error, and its loss trains the branches."""
    refine: bool = added(False, before=False)
    """Refine the multi-view depth from coarse to fine, up to the size of the images."""
    eval_rounds: int = 3
    """Outside training, the most rounds of refinement at a level. With 0, it is only as thorough as in training."""
    branch_pixels: int = added(0, before=0)
    """Outside training, larger images are shrunk to this for the branches. Training with `refine` sets it."""
    sliding_contrast: bool = added(True, before=False)
    """Measure local contrast in a window round each pixel, rather than against the means of fixed blocks."""
