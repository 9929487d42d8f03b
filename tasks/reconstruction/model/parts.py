"""Which network stands in each place of the model, as its options say: a compact one, or 3D-Fauna's."""

from torch import nn

from tasks.reconstruction.model import published, viewpoint
from tasks.reconstruction.model.body_plan import BodyPlan
from tasks.reconstruction.model.config import ModelConfig
from tasks.reconstruction.model.encoder import Articulator, code_head
from tasks.reconstruction.model.fields import Ellipsoid, Field, StickFigure, zero_linear


def make_fields(cfg: ModelConfig, feature_size: int, species_size: int) -> nn.ModuleDict:
    """With --model.layers 4 and --model.octaves 8, the published ones have their published sizes."""
    fields, gated = nn.ModuleDict(), cfg.fields == "gated"
    width, layers, octaves, code_size = cfg.width, cfg.layers, cfg.octaves, cfg.code_size
    if gated:
        fields["distance"] = Field(1, species_size, width, layers, octaves)
    else:
        fields["distance"] = published.ModulatedField(species_size, width, layers + 1, octaves)
    if cfg.deformation == "mixture":
        fields["offsets"] = Field(3 * cfg.deformations, species_size, width, layers, octaves - 2)
    else:
        fields["offsets"] = offsets = published.JoinedField(3, code_size, width, layers + 1, octaves + 2, mirror=True)
        nn.init.zeros_(offsets.output.weight)
    if gated:
        fields["features"] = Field(feature_size, species_size, width, layers, octaves)
        fields["albedo"] = Field(3, species_size + code_size, width, layers, octaves)
    else:
        fields["features"] = published.JoinedField(feature_size, species_size, width, layers + 1, octaves, mirror=False)
        fields["albedo"] = published.JoinedField(3, code_size, width, 2 * layers, octaves + 2, mirror=True)
    return fields


def make_code_heads(cfg: ModelConfig, channels: int) -> tuple[nn.Module, nn.Module | None, nn.Module | None]:
    """From a feature map to the codes of the shape, the viewpoint and the look. A shared head gives all three."""
    if cfg.heads == "shared":
        return code_head(channels, cfg.width, cfg.code_size), None, None
    shape, pose, look = (published.ConvHead(channels, cfg.width, size) for size in (cfg.code_size, None, cfg.code_size))
    return shape, pose, look


def make_readouts(cfg: ModelConfig, scored: bool) -> tuple[nn.Module, nn.Module, nn.Module]:
    """From those codes to the viewpoint, the light and the deformation."""
    shared = cfg.heads == "shared"
    pose_size = cfg.code_size if shared else cfg.width * published.HEAD_OUTPUT**2
    return (
        viewpoint.scored_head(pose_size) if scored else zero_linear(pose_size, viewpoint.LINKED_OUTPUTS),
        zero_linear(cfg.code_size, 4) if shared else published.LightHead(cfg.code_size, cfg.width, cfg.layers),
        nn.Linear(cfg.code_size, cfg.deformations) if cfg.deformation == "mixture" else nn.Identity(),
    )


def make_articulator(cfg: ModelConfig, channels: int) -> Articulator | published.SharedArticulator:
    sizes = (cfg.legs, cfg.code_size, channels, cfg.width, cfg.layers)
    if cfg.articulator == "shared":
        return published.SharedArticulator(*sizes)
    return Articulator(*sizes, cfg.has_body_plan)


def make_starting_shape(cfg: ModelConfig, species_size: int) -> BodyPlan | StickFigure | Ellipsoid:
    if cfg.has_body_plan:
        return BodyPlan(species_size)
    return StickFigure(cfg.legs, species_size) if cfg.stick_figure else Ellipsoid()
