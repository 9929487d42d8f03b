"""Turns poses into labelled pictures, a batch at a time: a camera, clothes, light, a backdrop and things in the way."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.hmr.batch import Scenes
from tasks.hmr.geometry.body import BETAS, Body
from tasks.hmr.geometry.camera import MARGIN, project, translation
from tasks.hmr.geometry.draws import Draws
from tasks.hmr.geometry.joints import COCO, GUIDE, JOINTS, pick
from tasks.vision.devices import on_cpu
from tasks.vision.raster import render_shaded
from tasks.vision.rotations import euler_to_matrix

# Shares of ordinary scenes.
WITH_OBJECT = 0.3
WITH_PARTNER = 0.25
MOST_HIDDEN = 0.4  # share of a sketch's keypoints that go unlabelled, at most


def render_scenes(scene: Scenes, backdrops: Tensor, body: Body) -> dict[str, Tensor]:
    """The picture and labels of each scene, under a sample's keys. `backdrops` is (B, 3, S, S) in 0..1."""
    draws, occluded, size = Draws(scene["dice"]), scene["occluded"], backdrops.shape[-1]

    # The subject.
    view = _view(draws)
    rotations, betas = _turn(scene["pose"], view, draws), draws.normal(1.0, BETAS)
    vertices, joints = body(rotations, betas)
    camera, focal, box, cut = _frame(vertices, scene["cut_off"], draws)
    position = translation(camera, focal)[:, None]
    keypoints = project(joints, camera, focal)

    # The second person stands an arm's length away: in any direction, or in front if the scene must be occluded.
    bearing = draws.uniform(-1, 1) * torch.where(occluded, 0.6, torch.pi)
    offset = torch.stack([bearing.sin(), draws.normal(0.15), -bearing.cos()], -1) * draws.uniform(0.4, 0.8, 1)
    has_partner, everyone = draws.chance(WITH_PARTNER) | occluded, torch.arange(len(focal), device=focal.device)
    # On a GPU the host would wait for the list of pairs. There all get a partner, and the absent ones become zeros.
    pairs = has_partner.nonzero()[:, 0] if on_cpu(focal) else everyone
    present = has_partner[pairs, None, None]
    partner_vertices, partner_joints = body(
        _turn(scene["partner"], view, draws)[pairs], draws.normal(1.0, BETAS)[pairs]
    )
    neighbours = project(pick(partner_joints, GUIDE) + offset[pairs, None], camera[pairs], focal[pairs])
    neighbours = F.pad(neighbours, (0, 1), value=1) * present

    # Both are drawn in one call, under the same light, and the nearer one shows at each pixel.
    zero, half = torch.zeros_like(focal), torch.full_like(focal, size / 2)
    intrinsics = torch.stack([focal * half, zero, half, zero, focal * half, half, zero, zero, zero + 1], -1)
    light = torch.stack([draws.uniform(-1, 1), draws.uniform(-1.5, 0.3), draws.uniform(-1, 0)], -1)
    ambient = draws.uniform(0.35, 0.9)

    rows = torch.cat([everyone, pairs])  # all subjects, then the partners
    meshes = torch.cat([vertices + position, (partner_vertices + offset[pairs, None] + position[pairs]) * present])
    colours = torch.cat([_dress(body, draws), _dress(body, draws)[pairs]])
    drawn = render_shaded(meshes, body.faces, intrinsics[rows], (size, size), colours, light[rows], ambient[rows])
    (people, partners), (shown, partner_shown), (depth, partner_depth) = (x.tensor_split([len(focal)]) for x in drawn)
    in_front = partner_shown & (~shown[pairs] | (partner_depth < depth[pairs]))
    hidden = torch.zeros_like(shown).index_copy(0, pairs, in_front)[:, None]
    people[pairs] = torch.where(in_front[:, None], partners, people[pairs])

    # Behind them goes a photo or generated clutter. Smooth noise stands for the folds of clothes.
    backdrops = torch.where(scene["has_backdrop"][:, None, None, None], backdrops, _clutter(size, draws))
    folds = 1 + F.interpolate(draws.normal(0.15, 1, 14, 14), size, mode="bilinear")
    image = torch.where(shown[:, None] | hidden, people * folds, backdrops)

    # In front go an object and, below the cut, either a table or the black beyond a photo's edge.
    cells = (torch.arange(size, device=focal.device) + 0.5) * 2 / size - 1
    thing = _blob(cells, draws.uniform(-0.5, 0.5, 2) * box, draws.uniform(0.12, 0.4, 2), draws.uniform(0, torch.pi))
    thing &= (draws.chance(WITH_OBJECT) | occluded)[:, None, None, None]
    below = cells[:, None] > cut[:, None, None, None]
    image = torch.where(thing | below, backdrops.flip(2, 3).lerp(draws.uniform(0, 1, 3, 1, 1), 0.4), image)
    image = image * ~(below & draws.chance(0.5, 1, 1, 1))

    # People who label photos leave out what is beyond the edge and about half of what is hidden.
    in_view, in_guide = keypoints[..., 1] < cut[:, None], pick(keypoints, GUIDE)
    covered = F.grid_sample((hidden | thing).float(), in_guide[:, None], "nearest", align_corners=False)
    turned_away = _turned_away(joints, draws)
    labelled = pick(in_view, GUIDE) & ~turned_away & ~((covered[:, 0, 0] > 0) & draws.chance(0.5, len(COCO)))
    guide = F.pad(in_guide, (0, 1), value=1) * labelled[..., None]
    return {
        "image": image.clamp(0, 1),
        "focal": focal,
        "box": box,
        "image_box": torch.cat([-box / 2, box], 1),
        "keypoints": F.pad(keypoints, (0, 1), value=1) * in_view[..., None],
        "guide": guide,
        "neighbour": torch.zeros_like(guide).index_copy(0, pairs, neighbours),
        "rotations": rotations,
        "betas": betas,
    }


def sketch_scenes(poses: Tensor, cut_off: Tensor, body: Body, draws: Draws) -> dict[str, Tensor]:
    """The labels of such scenes, without the cost of their pictures. Each person's neighbour is the one before."""
    rotations, betas = _turn(poses, _view(draws), draws), draws.normal(1.0, BETAS)
    vertices, joints = body(rotations, betas)
    camera, focal, box, cut = _frame(vertices, cut_off, draws)
    keypoints = project(joints, camera, focal)
    keypoints = F.pad(keypoints, (0, 1), value=1) * (keypoints[..., 1:] < cut[:, None, None])

    hidden = draws.chance(MOST_HIDDEN * draws.uniform(0, 1, 1) ** 3, len(COCO))
    guide = pick(keypoints, GUIDE) * ~(hidden | _turned_away(joints, draws))[..., None]
    neighbour = guide.roll(1, 0) + F.pad(draws.uniform(-0.6, 0.6, 1, 1), (0, 2))
    return {
        "focal": focal,
        "box": box,
        "keypoints": keypoints,
        "joints": F.pad(joints, (0, 1), value=1),
        "guide": guide,
        "detected": torch.zeros_like(guide),
        "has_detector": torch.zeros_like(cut_off),
        "neighbour": neighbour * draws.chance(WITH_PARTNER, 1, 1),
        "rotations": rotations,
        "betas": betas,
    }


def _view(draws: Draws) -> Tensor:
    """The half turn takes y up to a camera's y down. The camera also rolls and pitches a little (radians)."""
    roll = draws.normal(0.1)
    pitch = torch.pi + 0.1 + draws.normal(0.2)
    return euler_to_matrix(torch.stack([roll, pitch], -1), "zx")


def _turn(poses: Tensor, camera_from_world: Tensor, draws: Draws) -> Tensor:
    """Give each pose a new heading, more often towards the camera as in photos, and put it in the camera's frame."""
    left = poses[:, 0, :, 0]
    heading = torch.where(draws.chance(0.6), draws.normal(0.8), draws.uniform(-torch.pi, torch.pi))
    yaw = euler_to_matrix((heading - torch.atan2(-left[:, 2], left[:, 0]))[:, None], "y")
    return torch.cat([(camera_from_world @ yaw @ poses[:, 0])[:, None], poses[:, 1:]], 1)


def _frame(vertices: Tensor, is_cut: Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Aim a crop at what shows of each mesh. Returns its camera, focal length, box, and the y where it is cut off."""
    distance = draws.uniform(1.0, 2.5, 1).exp()  # 2.7 to 12 metres
    rays = vertices[..., :2] / (distance + vertices[..., 2])[..., None]
    top, bottom = rays[..., 1].aminmax(dim=1)
    cut = top.lerp(bottom, torch.where(is_cut, draws.uniform(0.3, 0.9), 1.0))
    shows = rays[..., 1:] <= cut[:, None, None]
    low, high = torch.where(shows, rays, torch.inf).amin(1), torch.where(shows, rays, -torch.inf).amax(1)
    extent = (high - low) * (1.03 + draws.normal(0.03, 2))  # clothes and hair
    centre = (low + high) / 2 + extent * draws.normal(0.02, 2)
    focal = 2 / (MARGIN * extent.amax(1) * (1 + draws.normal(0.04)))
    camera = torch.cat([-centre * focal[:, None], (focal[:, None] / distance).log()], 1)
    return camera, focal, extent * focal[:, None], torch.where(is_cut, (cut - centre[:, 1]) * focal, torch.inf)


def _turned_away(joints: Tensor, draws: Draws) -> Tensor:
    """(B, 17): the points of the face that lie on the far side of the head, in four scenes out of five."""
    points = pick(joints, GUIDE)
    outwards = F.normalize(points - points[:, 3:5].mean(1, keepdim=True), dim=-1)  # from between the ears
    on_face = torch.arange(len(COCO), device=joints.device) < COCO.index("left_shoulder")
    return on_face & (outwards[..., 2] > draws.uniform(0.2, 0.6, 1)) & draws.chance(0.8, 1)


def _colours(draws: Draws, *shape: int) -> Tensor:
    """(B, *shape, 3), mostly muted."""
    grey = draws.uniform(0.15, 1, *shape, 1).square()
    return grey.lerp(draws.uniform(0, 1, *shape, 3), draws.uniform(0, 1, *shape, 1).square())


def _dress(body: Body, draws: Draws) -> Tensor:
    """Vertex colours (B, V, 3): skin, eyes, hair, a top, trousers and shoes, each cut to a random length."""
    vertices = body.template[: body.vertex_count]
    at = dict(zip(JOINTS, torch.cat([body.rest_joints, body.template[body.vertex_count :]]), strict=True))
    across, height, forward = vertices[:, 0].abs(), vertices[:, 1], vertices[:, 2]
    sleeve = draws.uniform(at["left_shoulder"][0], 1.3 * at["left_wrist"][0], 1).minimum(at["left_wrist"][0])
    hem = at["left_ankle"][1] + draws.chance(0.3, 1) * draws.uniform(0.3, 0.65, 1)
    waist = at["pelvis"][1] + draws.uniform(-0.1, 0.1, 1)
    behind_ears = (forward < at["left_ear"][2]) & (height > at["left_ear"][1] - draws.uniform(0.02, 0.15, 1))
    near_eyes = (torch.stack([across, height, forward], -1) - at["left_eye"]).norm(dim=-1) < 0.022

    tone = draws.uniform(0.3, 1, 1, 1)
    colours = torch.cat([tone, 0.76 * tone**1.15, 0.64 * tone**1.25], -1)
    hair = colours * draws.uniform(0.2, 0.9, 1, 1).square()
    for region, colour in (
        ((height < at["neck"][1] - 0.02) & (height >= waist) & (across < sleeve), _colours(draws, 1)),
        ((height < waist) & (height > hem), _colours(draws, 1) * draws.uniform(0.4, 1, 1, 1)),
        (height < at["left_ankle"][1] + 0.03, _colours(draws, 1)),
        ((behind_ears & (across < 0.12)) | (height > at["left_eye"][1] + 0.05) | near_eyes, hair),
    ):
        colours = torch.where(region[..., None], colour, colours)
    return colours


def _blob(cells: Tensor, centre: Tensor, radii: Tensor, angle: Tensor) -> Tensor:
    """(B, 1, S, S) masks of turned rectangles with rounded corners."""
    x, y = (cells - centre[:, :1])[:, None, None, :], (cells - centre[:, 1:])[:, None, :, None]
    cos, sin, width, height = (value[:, None, None, None] for value in (angle.cos(), angle.sin(), *radii.T))
    return ((cos * x + sin * y) / width).square().square() + ((cos * y - sin * x) / height).square().square() < 1


def _clutter(size: int, draws: Draws) -> Tensor:
    """Backdrops (B, 3, S, S): patches of colour under a smooth wash."""
    patches = F.interpolate(_colours(draws, 5, 7).permute(0, 3, 1, 2), size)
    wash = F.interpolate(_colours(draws, 3, 3).permute(0, 3, 1, 2), size, mode="bilinear")
    return patches.lerp(wash, draws.uniform(0.2, 1, 1, 1, 1))
