"""The model's options."""

from dataclasses import dataclass
from typing import Literal

from common import UserError, added

MIN_CELL, MAX_CELL = 0.01, 0.5
HEADS = 4  # of the bone transformer, and the groups of the code head's norm
SHARED_HEADS = 8  # of the published bone transformer


@dataclass
class ModelConfig:
    legs: Literal[0, 4] = 4
    """Leg chains in the skeleton, of which a species with a body plan uses as many as it has. 0 leaves them out."""
    viewpoint: Literal["auto", "hypotheses", "continuous"] = "auto"
    """Four scored azimuths, or a single one. `auto` is continuous for one video and hypotheses for a collection."""
    backbone: str = "resnet18"
    """A built-in ResNet, a transformers hub name or folder, or a frozen `dino` (ViT-S/8) or `dinov2` (small)."""
    backbone_stages: int = 1
    """How many of the backbone's four stages to keep."""
    sees_mask: bool = True
    """Show the encoder the mask, and blank the background. Otherwise the mask only places the crop."""
    input_size: int = 64
    """Side of the crop that the encoder sees, in pixels."""
    render_size: int = 64
    """Side of the crop that the losses compare, in pixels."""
    stick_figure: bool = True
    """Start from a trunk, a neck and legs of learned proportions, rather than from an ellipsoid."""
    extent: tuple[float, float, float] = (1.3, 2.3, 2.7)
    """Half the width, height and length of the space for the shape. A crop is 4.4 wide."""
    coarse_cell: float = 0.16
    """Grid spacing at first."""
    fine_cell: float = 0.11
    """Grid spacing late in the run, and for evaluation and export."""
    width: int = 64
    """Hidden units of the fields, the heads and the bone transformer."""
    layers: int = 2
    """Hidden layers of each field, and blocks of the bone transformer."""
    octaves: int = 5
    """Frequencies in the fields' position encoding."""
    code_size: int = 128
    """Length of a frame's code."""
    deformations: int = 8
    """Learned offset fields that a frame mixes. With `per_frame` deformation, the morph targets of a predicted clip."""
    bank_size: int = 24
    """Keys of the semantic bank, and at least one per species. A model of one species needs none."""
    bank_top: int = 4
    """Keys that one frame draws on."""
    freeze_backbone: bool = False
    """Keep the backbone's pretrained weights as they are."""
    grid_stride: int = 1
    """Above 1, evaluate the distance field at every such node of the grid, and at the others only near the surface."""
    probe_points: int = 256
    """Points near the surface, and as many anywhere, at which the distance field's slope is held to 1."""

    # Each of these has a compact side, made for short runs, and then 3D-Fauna's.
    hypotheses: Literal["drawn", "scored"] = "drawn"
    """Compare four linked viewpoints by drawing them, or choose among four free ones by their predicted losses."""
    heads: Literal["shared", "separate"] = "shared"
    """One code per frame, or a convolutional head each for the viewpoint, the shape and the look."""
    fields: Literal["gated", "published"] = "gated"
    """Mirrored SiLU fields that a code gates, or the paper's deeper ReLU fields."""
    bank: Literal["seeded", "class_token"] = "seeded"
    """Ask the bank with fixed frames of the species, or with the batch itself, which depends on the process count."""
    deformation: Literal["mixture", "per_frame"] = "mixture"
    """Mix a few offset fields, or run one field on each frame's code."""
    skeleton: Literal["smooth", "published"] = "smooth"
    """Soft extremes and four bones a vertex, or the paper's placing, bone axes, joint limits and skin."""
    articulator: Literal["per_bone", "shared"] = "per_bone"
    """Whether each bone has input and output layers of its own in the bone transformer."""
    discriminator: Literal["projected", "stacked"] = "projected"
    """The species' code chooses the discriminator's last weights, or is stacked with its input."""
    crop: Literal["box", "area"] = "box"
    """Crop round the mask's box, or round its centroid by its area, where a ready-made crop is used whole."""
    unit_features: bool = False
    """Scale each pixel's feature target to length 1 and into 0..1, and end the feature field in a sigmoid."""
    shading_gradients: bool = False
    """Let the colour loss turn the surface's normals."""
    exact_slope: bool = False
    """Take the distance field's slope from its gradient rather than from differences, and measure no curvature."""

    body_plan: bool = added(False, before=False)
    """Give the stick figure a head, ears and a tail, with their bones, and each species its own number of legs."""
    asymmetry: bool = added(False, before=False)
    """Let a lone species with a continuous azimuth, as in one video, depart from mirror symmetry."""

    corrections: int = added(2, before=0)
    """Times that an encoder which sees the mask compares it with its own silhouette, and moves a body plan's joints."""
    steady_legs: bool = added(True, before=False)
    """Outside training, trade a body plan's left and right legs in the frames where that makes a video smoother."""

    @property
    def has_corrector(self) -> bool:
        return self.corrections > 0 and self.has_body_plan and self.sees_mask

    @property
    def has_body_plan(self) -> bool:
        return self.body_plan and self.stick_figure and self.skeleton == "smooth"

    @property
    def steadies_legs(self) -> bool:
        return self.steady_legs and self.has_body_plan and self.legs > 0

    def is_scored(self, continuous: bool) -> bool:
        """A continuous azimuth learns from drawn hypotheses, whatever the option says."""
        return self.hypotheses == "scored" and not continuous

    def validate(self) -> None:
        if not all(MIN_CELL <= cell <= MAX_CELL for cell in (self.coarse_cell, self.fine_cell)):
            raise UserError(f"--model.coarse_cell and --model.fine_cell must lie between {MIN_CELL} and {MAX_CELL}.")
        heads = SHARED_HEADS if self.articulator == "shared" else HEADS
        if self.width % heads:
            raise UserError(f"--model.width must be a multiple of {heads}.")
        if self.backbone == "dino" and not 1 <= self.backbone_stages <= 4:
            raise UserError("--model.backbone_stages must lie between 1 and 4.")


# 3D-Fauna's, for --preset paper.
PAPER_MODEL = {
    "backbone": "dino",
    "backbone_stages": 4,
    "sees_mask": False,
    "input_size": 256,
    "render_size": 256,
    "stick_figure": False,
    "body_plan": False,
    "asymmetry": False,
    "corrections": 0,
    "steady_legs": False,
    "extent": (3.5, 3.5, 3.5),
    "coarse_cell": 7 / 128,
    "fine_cell": 7 / 256,
    "viewpoint": "hypotheses",
    "width": 256,
    "layers": 4,
    "octaves": 8,
    "code_size": 256,
    "deformations": 32,
    "bank_size": 60,
    "bank_top": 10,
    "grid_stride": 4,
    "probe_points": 5000,
    "hypotheses": "scored",
    "heads": "separate",
    "fields": "published",
    "bank": "class_token",
    "deformation": "per_frame",
    "skeleton": "published",
    "articulator": "shared",
    "discriminator": "stacked",
    "crop": "area",
    "unit_features": True,
    "shading_gradients": True,
    "exact_slope": True,
}
