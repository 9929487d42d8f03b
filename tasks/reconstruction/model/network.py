"""The animal model: one rest shape per species, and a pose, a deformation and a look per frame.

The body's frame has y up, z along the body and x = 0 as its mirror plane. The view frame has x right, y up and z
towards a camera that stands at z = CAMERA_DISTANCE. Azimuth 0 faces the camera, and 90 degrees faces right.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.reconstruction.batch import HYPOTHESIS_NOISE, REHEARSAL_NOISE, VIEW_NOISE, Batch, Extras, Outputs, Rendering
from tasks.reconstruction.geometry.kinematics import handles, nudged, places
from tasks.reconstruction.geometry.published_skeleton import fit_published_skeleton, joint_limits
from tasks.reconstruction.geometry.rendering import Pose, RestShape, hypothesis_costs, to_screen
from tasks.reconstruction.geometry.skeleton import Skeleton, fit_skeleton, plan_skeleton
from tasks.reconstruction.geometry.tetrahedra import extract_surface, symmetric_grid
from tasks.reconstruction.model import parts, probes, rehearsal, viewpoint
from tasks.reconstruction.model.body_plan import BodyPlan
from tasks.reconstruction.model.config import ModelConfig
from tasks.reconstruction.model.corrector import Corrector
from tasks.reconstruction.model.deformation import lean_offsets, mixture_fields, per_frame_fields
from tasks.reconstruction.model.encoder import Encoding, make_backbone
from tasks.reconstruction.model.fields import Field, SemanticBank, as_unit_features
from tasks.reconstruction.model.published import ClassTokenBank
from tasks.reconstruction.model.stages import Stage
from tasks.vision.adapter import Architecture
from tasks.vision.backbones import Backbone, imagenet_normalise
from tasks.vision.devices import constant
from tasks.vision.dino import FROZEN_DINOS, DinoV1
from tasks.vision.raster import coverage, rasterize, silhouette, take, vertex_normals

log = logging.getLogger("quartet")

DETAIL_SCALE = 0.4  # slows the gated distance field down, so that a surface moves by less than a cell per step
FACING_COST = 0.5  # of a hypothesis that faces against the motion, in the units of 1 - IoU
LEAN_COST = 0.4  # a lasting departure from symmetry counts like so much of a frame's own deformation
TRUNK_HALF_WIDTH = 0.1  # a mesh with no vertex this near the mirror plane has lost its trunk


class AnimalModel(nn.Module):
    legs_follow: Tensor
    leg_pairs: Tensor
    prototypes: Tensor

    def __init__(
        self,
        cfg: ModelConfig,
        feature_size: int,
        species_count: int,
        continuous: bool,
        architecture: Architecture | None = None,
        anatomy: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`anatomy` has each species' number of `legs` and mean `descriptor`. Without it, all have `cfg.legs`."""
        super().__init__()
        self.cfg, self.continuous = cfg, continuous
        self.species_size = species_size = cfg.code_size // (2 if cfg.bank == "class_token" else 4)

        self.bank: SemanticBank | ClassTokenBank | None = None
        if cfg.bank == "seeded" and species_count > 1:
            self.bank = SemanticBank(max(cfg.bank_size, species_count), cfg.bank_top, 2 * feature_size, species_size)
        self.starting_shape = parts.make_starting_shape(cfg, species_size)
        self.fields = parts.make_fields(cfg, feature_size, species_size)
        self.backbone = make_backbone(cfg.backbone, cfg.backbone_stages, cfg.sees_mask, architecture)
        if cfg.freeze_backbone:
            self.backbone.freeze()
        channels = self.backbone.channels[-1]
        if cfg.bank == "class_token":
            self.bank = ClassTokenBank(cfg.bank_size, cfg.bank_top, channels, species_size)
        self.code_head, self.pose_head, self.look_head = parts.make_code_heads(cfg, channels)
        self.view_head, self.light_head, self.deformation_head = parts.make_readouts(cfg, cfg.is_scored(continuous))
        self.articulator = parts.make_articulator(cfg, channels)
        if cfg.skeleton == "published":  # these change in training, so the weights keep them
            self.register_buffer("legs_follow", torch.tensor(False))
            self.articulator.register_buffer("limits", torch.tensor(joint_limits(cfg.legs, hinges=False)))
        self.leans = cfg.asymmetry and continuous and species_count == 1
        if cfg.asymmetry:  # also where it is not used, so that a run can be continued on other data
            self.fields["lean"] = Field(3, species_size, cfg.width, cfg.layers, cfg.octaves - 2)
        self.corrector = Corrector(len(self.articulator.limits), cfg.width) if cfg.has_corrector else None
        counts = [min(species["legs"], cfg.legs) for species in anatomy] or [cfg.legs]
        self.register_buffer("leg_pairs", torch.tensor([[legs > 2, legs > 0] for legs in counts]), persistent=False)
        self.register_buffer("prototypes", torch.tensor([each["descriptor"] for each in anatomy]), persistent=False)
        # The frozen network whose features the bank is asked with. It is here only to be saved with the weights.
        self.feature_network: Backbone | DinoV1 | None = None

    def forward(self, batch: Batch, stage: Stage, window: int = 1) -> Outputs:
        """Reconstruct and render N frames of one species, in runs of `window`. Only the backbone is autocast."""
        seen, size = self.see(batch["input"]), batch["mask"].shape[-1]
        if self.training and self.cfg.skeleton == "published":
            self.legs_follow.fill_(stage.legs_follow)
            free, hinged = constant([joint_limits(self.cfg.legs, hinges) for hinges in (False, True)], seen.keys)
            self.articulator.limits.copy_(hinged if stage.hinges else free)
        with torch.autocast(seen.keys.device.type, enabled=False):
            shape = self.rest_shape(seen.summary if self.cfg.bank == "class_token" else batch["descriptors"][0], stage)
            pose, extras = self.estimate_pose(seen, shape, batch, stage)
            if stage.correct and self.corrector is not None:
                first_look = places(handles(shape.skeleton, pose))
                pose, _ = self.corrected(shape, pose, batch["input"][:, 3])
                extras["correction"] = first_look - places(handles(shape.skeleton, pose)).detach()
            if stage.deform:
                shape, pose = self.deformed(shape, pose, most=len(pose))
            rendering = self.render(shape, pose, size)
            if stage.keep_apart:
                left, right = shape.skeleton.leg_joints(pose.joints)[..., 0].unbind(2)
                extras["leg_gaps"] = left - right
            if stage.probe:
                assert stage.seed is not None
                extras |= self.probe_distance(shape, stage.seed, self.cfg.probe_points)
            if stage.rehearse:
                first = slice(None, None, window)  # one frame of each window
                extras |= self.rehearse(shape, pose[first], batch["noise"][first, REHEARSAL_NOISE], stage)
            if stage.random_view:
                azimuth = 2 * math.pi * batch["noise"][:, VIEW_NOISE]
                turned = replace(pose, view=pose.view + F.pad(azimuth, (1, 1)))
                screen = to_screen(shape.posed(turned), size)
                extras["random_alpha"] = silhouette(screen, shape.faces, coverage(screen, shape.faces, (size, size)))
        return {**rendering, **extras}

    @property
    def prior_parts(self) -> tuple[str, ...]:
        """The modules that learn at --field_lr_scale. Of the published fields, those that see a frame do not."""
        fields = ("fields.distance", "fields.features") if self.cfg.fields == "published" else ("fields",)
        return (*fields, "starting_shape", "bank")

    def seed_bank(self, descriptors: list[Tensor]) -> None:
        if isinstance(self.bank, SemanticBank):
            self.bank.seed(descriptors)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the encoder alone. The mesh, and all that follows from it, has another size at every step."""
        self.backbone.compile(*args, **kwargs)

    def encode(self, crops: Tensor) -> Tensor:
        """The backbone's feature map [N, C, h, w] of colours and masks [N, 4, H, W]."""
        return self.see(crops).keys

    def see(self, crops: Tensor) -> Encoding:
        """All that the backbone gives. 3D-Fauna shows its DINO colours in -1..1, though it was trained on others."""
        x = 2 * crops[:, :3] - 1 if self.cfg.backbone == "dino" else imagenet_normalise(crops[:, :3])
        if self.cfg.sees_mask:
            mask = crops[:, 3:]
            x = x * mask if self.cfg.backbone in FROZEN_DINOS else torch.cat([x * mask, 2 * mask - 1], 1)
        maps = self.backbone(x)
        if self.cfg.backbone != "dino":
            return Encoding.of(maps[-1].float())
        class_token, tokens, keys = (level.float() for level in maps)
        return Encoding(keys, tokens, class_token.flatten(1))

    def detail(self, points: Tensor, species: Tensor) -> Tensor:
        """What the distance field adds [P] to the starting shape."""
        return (DETAIL_SCALE if self.cfg.fields == "gated" else 1) * self.fields["distance"](points, species)[:, 0]

    def distance(self, points: Tensor, species: Tensor, sculpt: bool, legs: Tensor | None = None) -> Tensor:
        """Signed distance [P] to the rest surface, positive inside."""
        return self._sculpted(points, species, self.detail(points, species) if sculpt else 0 * points[:, 0], legs)

    def _sculpted(self, points: Tensor, species: Tensor, detail: Tensor, legs: Tensor | None) -> Tensor:
        if isinstance(self.starting_shape, BodyPlan):
            return self.starting_shape(points, species, detail, self.leg_pairs[0] if legs is None else legs)
        return self.starting_shape(points, species, detail)

    def legs_of(self, descriptors: Tensor) -> Tensor:
        """Whether the species that is nearest to these frames [K, D] has its front and its hind legs: bool [2]."""
        if len(self.leg_pairs) == 1 or not isinstance(self.bank, SemanticBank):
            return self.leg_pairs.any(0)
        nearest = (self.prototypes - descriptors.mean(0)).norm(dim=1).argmin()
        return self.leg_pairs.index_select(0, nearest[None])[0]

    def rest_shape(self, descriptors: Tensor, stage: Stage) -> RestShape:
        """The mesh and skeleton of the species that some frames' descriptors [K, D] suggest."""
        species = self.bank(descriptors) if self.bank else descriptors.new_zeros(self.species_size)
        cell = self.cfg.fine_cell if stage.fine else self.cfg.coarse_cell
        shift = (0.0, 0.0)
        if stage.seed is not None:  # a new grid each step, so that the field learns between the nodes too
            stretch, up, forward = np.random.default_rng([*stage.seed, 1]).uniform(-0.5, 0.5, 3).tolist()
            cell, shift = cell * (1 + stretch / 5), (cell * up, cell * forward)
        grid = symmetric_grid(self.cfg.extent, cell, species.device, shift)
        legs = self.legs_of(descriptors)
        extract = partial(extract_surface, grid=grid, stride=self.cfg.grid_stride)
        vertices, faces = extract(partial(self.distance, species=species, sculpt=stage.sculpt, legs=legs))
        if vanished := not (vertices[:, 0].abs() < TRUNK_HALF_WIDTH).any():  # nothing is left, or only the legs
            _warn_vanished()
            vertices, faces = extract(partial(self.distance, species=species, sculpt=False, legs=legs))
        mixes = stage.deform and self.cfg.deformation == "mixture"
        offsets = mixture_fields(self.fields["offsets"], vertices, species) if mixes else None
        if self.cfg.skeleton == "published":
            skeleton: Skeleton = fit_published_skeleton(vertices, self.cfg.legs, self.legs_follow)
        elif isinstance(self.starting_shape, BodyPlan):
            skeleton = plan_skeleton(vertices, self.starting_shape.landmarks(species), legs, self.cfg.legs)
        else:
            skeleton = fit_skeleton(vertices, self.cfg.legs, self.starting_shape.feet(species))
        if not (self.leans and stage.sculpt):
            return RestShape(vertices, faces, offsets, skeleton, species, vanished)
        lean = lean_offsets(self.fields["lean"], vertices, species)
        return RestShape(vertices + lean, faces, offsets, skeleton, species, vanished, lean)

    def deformed(self, shape: RestShape, pose: Pose, most: int) -> tuple[RestShape, Pose]:
        """A `per_frame` deformation as a mixture of at `most` so many fields, which is all that other code knows."""
        if self.cfg.deformation == "mixture":
            return shape, pose
        offsets, weights = per_frame_fields(self.fields["offsets"], shape.vertices, pose.deformation, most)
        return replace(shape, offsets=offsets), replace(pose, deformation=weights)

    def estimate_views(self, code: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Hypotheses [N, 4, 3], position [N, 3], scores [N, 4], and the continuous azimuth's sine and cosine [N, 2]."""
        return viewpoint.linked_views(self.view_head(code))

    def rehearse(self, shape: RestShape, pose: Pose, noise: Tensor, stage: Stage) -> Extras:
        """The encoder's errors on the model's own picture of each pose, from a new side and in another stride."""
        return rehearsal.rehearse(self, shape, pose, noise, stage)

    def corrected(self, shape: RestShape, pose: Pose, mask: Tensor) -> tuple[Pose, list[Tensor]]:
        """The pose after the corrector's looks at the `mask` [N, S, S], and the places [N, M, 2] that each aimed at."""
        if self.corrector is None:
            return pose, []
        if self.cfg.deformation == "per_frame":  # its offsets are made afterwards
            shape = replace(shape, offsets=None)
        aims = []
        for _ in range(self.cfg.corrections):
            now, shifts = self.corrector(shape, pose, mask)
            pose = nudged(shape.skeleton, pose, shifts, self.articulator.limits)
            aims.append(now + shifts)
        return pose, aims

    def estimate_pose(
        self,
        feature_map: Tensor | Encoding,
        shape: RestShape,
        batch: Batch | None,
        stage: Stage,
        quadrant: Tensor | None = None,
    ) -> tuple[Pose, Extras]:
        """Each frame's pose, and what the viewpoint loss needs. Only training looks at the `batch`.

        `quadrant` [N] says which of the drawn hypotheses to take, where that is known.
        """
        seen = feature_map if isinstance(feature_map, Encoding) else Encoding.of(feature_map)
        code = self.code_head(seen.keys)
        pose_code = code if self.pose_head is None else self.pose_head(seen.keys)
        look = code if self.look_head is None else self.look_head(seen.tokens)
        if self.cfg.is_scored(self.continuous):
            view, position, outputs = self._scored_view(pose_code, batch, stage)
        else:
            view, position, outputs = self._drawn_view(pose_code, shape, batch, stage, quadrant)

        joints = code.new_zeros(len(code), len(shape.skeleton.starts), 3)
        pose = Pose(view, position, joints, self.deformation_head(code), look, self.light_head(look))
        if stage.articulate:
            with torch.no_grad():
                starts, ends = pose.to_view(shape.skeleton.starts), pose.to_view(shape.skeleton.ends)
                midpoints = 2 * to_screen((starts + ends) / 2, 1)[..., :2] - 1
            pose.joints = self.articulator(code, seen.keys, torch.cat([starts, ends], -1), midpoints)
        return pose, outputs

    def _drawn_view(
        self, code: Tensor, shape: RestShape, batch: Batch | None, stage: Stage, quadrant: Tensor | None
    ) -> tuple[Tensor, Tensor, Extras]:
        views, position, scores, heading = self.estimate_views(code)
        outputs: Extras = {"scores": scores, "heading": heading}
        choice = scores.argmax(1) if quadrant is None else quadrant
        if stage.search:
            assert batch is not None
            with torch.no_grad():
                features = self.features(shape.symmetric, shape.species)
                targets = as_unit_features(batch["features"]) if self.cfg.unit_features else batch["features"]
                costs = hypothesis_costs(shape, features, views, position, batch["mask"], targets)
                if "facing" in batch:
                    costs = costs - FACING_COST * batch["facing"][:, None] * views[..., 1].sin().sign()
            choice = outputs["best_hypothesis"] = costs.argmin(1)
            if stage.explore:
                choice = (viewpoint.HYPOTHESES * batch["noise"][:, HYPOTHESIS_NOISE]).long()
        view = views.take_along_dim(choice[:, None, None], 1)[:, 0]
        if self.continuous and not stage.search:
            view = torch.stack([view[:, 0], torch.atan2(heading[:, 0], heading[:, 1]), view[:, 2]], 1)
        return view, position, outputs

    def _scored_view(self, code: Tensor, batch: Batch | None, stage: Stage) -> tuple[Tensor, Tensor, Extras]:
        views, position, scores = viewpoint.free_views(self.view_head(code), stage.pitch)
        choice, weight = viewpoint.choose_by_score(scores, batch.get("noise") if batch else None, stage)
        view, score = views.take_along_dim(choice[:, None, None], 1)[:, 0], scores.gather(1, choice[:, None])[:, 0]
        return view, position, {"scores": scores, "chosen_score": score, "chosen_weight": weight}

    def albedo(self, points: Tensor, shape: RestShape, appearance: Tensor, owner: Tensor) -> Tensor:
        """Colour [P, 3] of rest points, each as it looks in frame `owner`."""
        if self.cfg.fields == "gated":
            appearance = torch.cat([shape.species.expand(len(appearance), -1), appearance], 1)
        return self.fields["albedo"](points, appearance, owner).sigmoid()

    def features(self, points: Tensor, species: Tensor) -> Tensor:
        """The feature field [P, C] at rest points."""
        values = self.fields["features"](points, species)
        return values.sigmoid() if self.cfg.unit_features else values

    def render(self, shape: RestShape, pose: Pose, size: int) -> Rendering:
        """Images of the posed shape. Colours and features are lists over the P covered pixels, which `pixel` names."""
        vertices = shape.posed(pose)
        screen = to_screen(vertices, size)
        fragments = rasterize(screen, shape.faces, (size, size))
        rest_points = fragments.interpolate(shape.symmetric)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.cfg.shading_gradients):
            normals = F.normalize(fragments.interpolate(vertex_normals(vertices, shape.faces)), dim=1)
        ambient, diffuse, direction = pose.lamp()
        facing = (normals * take(direction, fragments.image)).sum(1, keepdim=True).clamp(min=0)
        shading = take(ambient, fragments.image) + take(diffuse, fragments.image) * facing
        return {
            "alpha": silhouette(screen, shape.faces, fragments.mask),
            "pixel": fragments.pixel,
            "colors": self.albedo(rest_points, shape, pose.appearance, fragments.image) * shading,
            "features": self.features(rest_points, shape.species),
            "screen": screen,
            "markers": to_screen(shape.markers(pose), 1)[..., :2],
            "corners": fragments.corners,
            "barycentrics": fragments.weights,
            "view": pose.view,
            "position": pose.position,
            "joints": pose.joints,
            "offsets": shape.deformation(pose) + (0 if shape.lean is None else LEAN_COST * shape.lean),
            "species": shape.species.detach(),
        }

    def probe_distance(self, shape: RestShape, seed: tuple[int, int], count: int = 256) -> Extras:
        """The field's slope and curvature, at `count` points near the surface and as many anywhere."""

        def field(points: Tensor) -> tuple[Tensor, Tensor]:
            detail = self.detail(points, shape.species)
            return self._sculpted(points, shape.species, detail, shape.skeleton.legs), detail

        reach = probes.PUBLISHED_REACH if self.cfg.exact_slope else self.cfg.fine_cell / 2
        points = probes.random_points(shape, self.cfg.extent, reach, seed, count)
        if self.cfg.exact_slope:
            return probes.by_gradient(field, points, shape.vanished)
        return probes.by_differences(field, points, reach, shape.vanished)


@cache
def _warn_vanished() -> None:
    log.warning(
        "The surface has vanished. The starting shape stands in for it, and training pulls the field back there. "
        "If the scores do not recover, start again with a lower --learning_rate."
    )
