"""What goes into the model and what comes out: plain dicts, with the shape and unit of each key.

N is frames, S is --model.render_size, V vertices, J bones, and P the pixels that the mesh covers in all N frames.
"""

from typing import NotRequired, TypedDict

from torch import Tensor

# A frame's `noise` is uniform in 0..1. The data set draws it, so that it is the same on any number of ranks.
NOISE_SIZE = 16
HYPOTHESIS_NOISE = 0  # picks a random viewpoint hypothesis
VIEW_NOISE = slice(1, 2)  # turns the animal for the discriminator
GREED_NOISE = 2  # decides between the best-scored hypothesis and the random one
REHEARSAL_NOISE = slice(1, None)  # turns it and changes its stride; see `Pose.varied`


class Batch(TypedDict):
    """Square crops round one species. The frames of a window follow each other."""

    input: Tensor  # [N, 4, input_size, input_size] RGB and mask in 0..1, for the encoder
    image: Tensor  # [N, 3, S, S] RGB in 0..1
    mask: Tensor  # [N, S, S] the share of each pixel that is the animal
    valid: Tensor  # [N, S, S] 1 where the mask is known: in the frame, and not on a trimap's band
    distance: Tensor  # [N, S, S] to the mask's outline, in crop sides

    # Training samples always have these. A bare crop, as prediction uses, does not.
    features: NotRequired[Tensor]  # [N, C, S, S] feature targets, with a mean square of 1
    descriptors: NotRequired[Tensor]  # [N, K, 2C] of K frames of the species, for the bank
    jitter: NotRequired[Tensor]  # [N, 3] factors on the input's brightness, contrast and saturation
    noise: NotRequired[Tensor]  # [N, NOISE_SIZE]

    # Only for a species whose front is known.
    facing: NotRequired[Tensor]  # [N] from -1 if it surely faces left, to 1 for right

    # Only from `losses.targets`.
    overlap: NotRequired[Tensor]  # [N, S, S] 1 where colours and features count. Otherwise, where `mask` is full

    # Only for a species that has such files.
    flow: NotRequired[Tensor]  # [N, 2, S, S] x and y motion to the next frame, in units where the crop spans 2
    has_flow: NotRequired[Tensor]  # [N] 1 or 0
    background: NotRequired[Tensor]  # [N, 3, S, S] the empty scene
    has_background: NotRequired[Tensor]  # [N] 1 or 0


class Rendering(TypedDict):
    """Pictures of the posed mesh, and the pose that they show."""

    alpha: Tensor  # [N, S, S] the silhouette, with gradients on its outline
    pixel: Tensor  # [P] indices into the flattened [N, S, S]
    colors: Tensor  # [P, 3] lit RGB
    features: Tensor  # [P, C]
    corners: Tensor  # [P, 3] the vertices of the face that each pixel shows
    barycentrics: Tensor  # [P, 3] their weights
    screen: Tensor  # [N, V, 3] x and y in pixels, and depth
    markers: Tensor  # [N, M, 2] some of the vertices in crop sides, with gradients to the legs only
    view: Tensor  # [N, 3] elevation, azimuth and roll, in radians
    position: Tensor  # [N, 3] in the view frame
    joints: Tensor  # [N, J, 3] radians
    offsets: Tensor  # [N, V, 3] from the symmetric rest shape; zeros [N, 1, 3] while there are none
    species: Tensor  # [D] the bank's code, without gradients


class Extras(TypedDict, total=False):
    """What the model adds to a rendering. Each group is there exactly when the `Stage` field named above it is on."""

    # estimate
    scores: Tensor  # [N, 4] logits of the viewpoint hypotheses or, if `scored`, the losses expected of them
    heading: Tensor  # [N, 2] sine and cosine of the continuous azimuth; not if `scored`
    # scored
    chosen_score: Tensor  # [N] that of the rendered hypothesis
    chosen_weight: Tensor  # [N] of its image losses
    # search
    best_hypothesis: Tensor  # [N] 0 to 3
    # keep_apart
    leg_gaps: Tensor  # [N, 2, 3] how far each joint of a left leg is to the left of its twin, at the front and back
    # probe
    slope: Tensor  # [points] the length of the distance field's gradient
    curvature: Tensor  # [points] its Laplacian near the surface
    lost_shape: Tensor  # [points] the learned distance if the surface has vanished, and otherwise 0
    # rehearse
    rehearsed_view: Tensor  # [windows, 7 or 10] errors of the azimuth or its quadrant, elevation, roll and position
    rehearsed_legs: Tensor  # [windows, M, 2] errors of the markers or the handles, in the view frame's units
    # correct, if the model has a corrector
    correction: Tensor  # [N, M, 2] from the corrected places of the handles to those of the encoder's first look
    rehearsed_shifts: Tensor  # [windows, corrections x M, 2] errors of the places that it aimed at; only with rehearse
    # random_view
    random_alpha: Tensor  # [N, S, S] the silhouette from a random azimuth


class Outputs(Rendering, Extras):
    """The result of `AnimalModel.forward`."""
