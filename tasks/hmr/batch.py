"""What goes into the model and what comes out of it, for B people.

Crop coordinates run from -1 to 1. 3D values are in metres from the pelvis, in the crop's camera: x right, y down and
z forward (see geometry/camera.py). A label that is missing is all zeros.
"""

from typing import NotRequired, TypedDict

from torch import Tensor

BACKGROUND_VOXELS = 32  # per person, for the joint-to-non-joint contrast


class Scenes(TypedDict):
    """The R people of a batch who come from motion capture, and whom `prepare` has yet to render."""

    row: Tensor  # (R,) their places in the batch
    pose: Tensor  # (R, 24, 3, 3) with y up
    partner: Tensor  # (R, 24, 3, 3) the pose of a second person, who may be put into the scene
    occluded: Tensor  # (R,) whether an object and the second person must be in front
    cut_off: Tensor  # (R,) whether the lower body is out of view
    has_backdrop: Tensor  # (R,) whether the batch's image is a photo to put behind the scene
    dice: Tensor  # (R, 768) uniform random numbers, which decide all else about the scene


class Batch(TypedDict, total=False):
    """As `collate` stacks it and `prepare` completes it."""

    # The model's inputs.
    image: Tensor  # (B, 3, S, S) RGB in 0..1. Before `prepare`: (B, S, S, 3) uint8.
    close_up: Tensor  # the same crop at the pose finder's size, if there is one; not in training samples
    guide: Tensor  # (B, 17, 3) x, y in the crop, 1 if given. Before `prepare`: the labelled 2D pose.
    box: Tensor  # (B, 2) the person's width and height in crop units
    focal: Tensor  # (B,) of the crop, in crop units

    # Labels.
    keypoints: Tensor  # (B, 30, 3) x, y in the crop, 1 if labelled
    joints: Tensor  # (B, 30, 4) x, y, z, 1 if labelled
    rotations: Tensor  # (B, 24, 3, 3) each joint relative to its parent
    pose_mask: Tensor  # (B, 24) 1 for the rotations that can be trusted
    pose_is_truth: Tensor  # (B,) rather than a fit to other labels
    betas: Tensor  # (B, 10) the body's shape
    has_shape: Tensor  # (B,) whether the betas are those of the neutral body in use
    gender: Tensor  # (B,) an index into GENDERS

    # The way back to the photo.
    index: Tensor  # (B,) the person's place in their data set
    image_box: Tensor  # (B, 4) x, y, width, height in the photo's pixels
    image_from_crop: Tensor  # (B, 3, 3) a homography
    camera_from_crop: Tensor  # (B, 3, 3) a rotation
    lens: Tensor  # (B, 3) of a flat crop: the photo's principal point and focal length in crop units; else zeros

    # What `prepare` makes the image and the guide from.
    gain: Tensor  # (B, 3) of each colour channel
    detected: Tensor  # (B, 17, 3) a real detector's 2D pose; zeros if it missed the person
    has_detector: Tensor  # (B,) whether a detector was run on the data
    neighbour: Tensor  # (B, 17, 3) the 2D pose of someone who overlaps this person
    guide_dice: Tensor  # (B, 80) uniform random numbers for the guide's errors
    voxel_dice: Tensor  # (B, BACKGROUND_VOXELS) the same, to pick the contrast's voxels
    scene: Scenes

    # Added by `prepare`.
    confidence: Tensor  # (B, 17) of the guide's points outside training: 1 for labels, a detector's score, 0 if absent
    fitted_joints: Tensor  # (B, 30, 3) of the labelled body
    fitted_keypoints: Tensor  # (B, 30, 3) those joints in the crop, 1 if the body could be placed
    targets: dict[str, tuple[str, Tensor, Tensor]]  # by loss term: the output's name, its target, where that is known
    mean_over_all: bool  # whether a term's mean also counts the entries that are not known, as zeros


class Outputs(TypedDict):
    rotations: Tensor  # (B, 24, 3, 3) each joint relative to its parent; the first is in the crop's camera
    betas: Tensor  # (B, 10)
    camera: Tensor  # (B, 3) the pelvis's x and y in the crop, and the logarithm of crop units per metre
    joints: Tensor  # (B, 30, 3) of the posed body
    keypoints: Tensor  # (B, 30, 2) those joints in the crop
    located: Tensor  # (B, 15, 3) the decoder's own joints, in the volume's -1..1
    volume: Tensor  # (B, voxels, width) features
    spots: NotRequired[Tensor]  # (B, 17, cells) the log-probabilities of the spotter, if there is one
    found: NotRequired[Tensor]  # (B, 17, 3) the pose finder's x, y and confidence; zeros for people who have a guide
    loss_variances: Tensor  # (6,) of the learned loss weights. It is an output so that DDP sees it in use.
