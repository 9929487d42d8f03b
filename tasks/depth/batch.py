"""What the model takes and gives. B samples of V views, the reference first, of H x W pixels; D depth planes.

Depth is z in metres, or in the poses' units where those are not metric. A label of 0 means unknown.
"""

from typing import NotRequired, TypedDict

from torch import Tensor

CELL = 4  # pixels along the side of a cell of the cost volume


class Batch(TypedDict):
    """The model needs only the first four. Any V from 2 and any H and W will do."""

    images: Tensor  # [B, V, 3, H, W], RGB in 0..1, free of lens distortion
    intrinsics: Tensor  # [B, V, 3, 3], in pixels; the first pixel's centre is (0, 0)
    source_from_reference: Tensor  # [B, V - 1, 4, 4], rigid, in metres
    depth_range: Tensor  # [B, 2], the nearest and farthest depth that the model may answer with
    index: NotRequired[Tensor]  # [B], the samples' numbers in their set
    depth_scale: NotRequired[Tensor]  # [B], a factor on all of a sample's lengths, as in DDAD's published protocol
    depth: NotRequired[Tensor]  # [B, H, W] for the losses; for scores, at the image's full size and 0 where not scored

    # In samples for scores.
    typical_depth: NotRequired[Tensor]  # [B], the training median, which is the baseline's answer

    # In prediction, if the scene has sparse points.
    anchors: NotRequired[Tensor]  # [B, H, W], their depths, and 0 elsewhere; they set the single view's scale

    # In samples for the losses.
    sparse: NotRequired[Tensor]  # [B] bool, in sets where some labels are only sparse points: whether these are
    unmasked: NotRequired[Tensor]  # [B, H, W], in those sets too: 0 where the reference's mask says to ignore it
    true_poses: NotRequired[Tensor]  # [B] bool: False if they were spoiled on purpose, or there is no baseline
    occluder: NotRequired[Tensor]  # [B, H, W], 1 where augmentation has hung a cut-out before the scene

    # In augmented samples.
    sweep_range: NotRequired[Tensor]  # [B, 2], `depth_range` with its ends moved a little
    single_error: NotRequired[Tensor]  # [B, 4, 6], noise for the single view's log depth, before the gate sees it


class Outputs(TypedDict):
    fused: Tensor  # [B, H, W], the answer: a blend of the next two
    single: Tensor  # [B, H, W], depth from the reference image alone, unless `exchange_back` is on
    multi: Tensor  # [B, H, W], depth from matching the views
    swept: Tensor  # [B, H, W], that depth as the plane sweep gives it, before it is refined
    single_confidence: Tensor  # [B, H, W] in 0..1, an estimate of 1 - the relative error
    multi_confidence: Tensor  # [B, H, W], likewise
    gate: Tensor  # [B, H, W] in 0..1, the share of `multi` in `fused`
    gate_odds: Tensor  # [B, H, W], the log odds that `multi` is the better one
    fallback: Tensor  # [B, H, W], `single` as the gate saw it, with any `single_error`
    planes: Tensor  # [B, D, 1, 1], the log depths of the sweep
    plane_log_probability: Tensor  # [B, D, h, w], for each cell, straight from the cost volume
