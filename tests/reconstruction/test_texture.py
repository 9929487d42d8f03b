import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tasks.reconstruction.data.records import Box, Frame
from tasks.reconstruction.geometry.atlas import unwrap
from tasks.reconstruction.geometry.rendering import to_camera, to_screen
from tasks.reconstruction.predict.export import textured_files
from tasks.reconstruction.predict.gltf import write_glb, write_textured_glb
from tasks.reconstruction.predict.inference import Reconstruction
from tasks.reconstruction.predict.texture import bake_texture
from tasks.vision.images import to_rgb
from tasks.vision.masks import interpret_mask
from tasks.vision.raster import rasterize
from tests.glb import Player, validate
from tests.reconstruction.test_kinematics import posed_model

SIDE = 400


def coat(points, brand):
    """Stripes that are finer than the mesh, and with a `brand`, blue on the left flank alone."""
    stripes = 0.5 + 0.4 * (45 * points[:, 2]).sin()
    return torch.stack([stripes, 0.2 + 0 * stripes, brand * (points[:, 0] > 0).float()], 1)


def filmed(tmp_path, azimuths, brand=0.0):
    """A true reconstruction of frames with a green background."""
    _, shape, pose = posed_model(len(azimuths))
    pose.view[:] = torch.tensor([[0.1, azimuth, 0.05] for azimuth in azimuths])
    pose.position[:] = torch.tensor([0.1, 0.2, -0.5])
    pose.joints[:, 8, 0] = 0.4
    seen = rasterize(to_screen(shape.posed(pose), SIDE), shape.faces, (SIDE, SIDE))
    images = seen.to_image(coat(seen.interpolate(shape.vertices), brand)).permute(0, 2, 3, 1)
    images[~seen.mask] = torch.tensor([0.0, 1.0, 0.0])
    frames = [
        Frame(
            tmp_path / f"{number}.png",
            number,
            object_id=1,
            box=Box(0, 0, SIDE),
            pixels=to_rgb(image.numpy()),
            labels=interpret_mask(mask.numpy()),
        )
        for number, (image, mask) in enumerate(zip(images, seen.mask, strict=True))
    ]
    return Reconstruction(frames, shape, pose)


def looks(path):
    """The rest position [F, 3] of each face's middle in a file, and the colour there, as a viewer would find it."""
    player = Player(path)
    (primitive,) = player.gltf["meshes"][0]["primitives"]
    texture = player.gltf["materials"][primitive["material"]]["pbrMetallicRoughness"]["baseColorTexture"]["index"]
    view = player.gltf["bufferViews"][player.gltf["images"][player.gltf["textures"][texture]["source"]]["bufferView"]]
    image = np.array(Image.open(io.BytesIO(player.binary[view["byteOffset"] :][: view["byteLength"]]))) / 255
    faces = player.read(primitive["indices"]).reshape(-1, 3)
    points, uvs = (player.read(primitive["attributes"][key])[faces].mean(1) for key in ("POSITION", "TEXCOORD_0"))
    column, row = (uvs * len(image)).astype(int).T
    return torch.tensor(points), torch.tensor(image[row, column]).float()


def export(tmp_path, result):
    seconds = torch.arange(len(result.frames)).float()
    write_textured_glb(tmp_path / "a.glb", result.shape, result.pose, bake_texture(result), seconds)
    return tmp_path / "a.glb"


def test_no_two_faces_share_a_texel_and_none_is_squashed():
    _, shape, _ = posed_model(1)
    atlas = unwrap(shape.vertices, shape.faces, density=100)
    assert torch.equal(atlas.origins[atlas.faces], shape.faces)
    assert atlas.texels.min() >= 1 and atlas.texels.max() <= atlas.size - 1

    def areas(corners):
        a, b, c = F.pad(corners, (0, 3 - corners.shape[-1])).unbind(1)
        return torch.linalg.cross(b - a, c - a).norm(dim=1) / 2

    flat, true = areas(atlas.texels[atlas.faces]), 100**2 * areas(shape.vertices[shape.faces])
    assert (flat > 0.09 * true)[true > 0.1].all() and flat.sum() > 0.7 * true.sum()
    drawn = rasterize(F.pad(atlas.texels, (0, 1), value=1)[None], atlas.faces, (atlas.size,) * 2, False)
    assert len(drawn.pixel) == pytest.approx(flat.sum().item(), rel=0.005)


def test_fine_stripes_reach_the_texture_and_the_side_that_was_never_seen(tmp_path):
    points, colors = looks(export(tmp_path, filmed(tmp_path, [1.4, 1.7])))
    errors = (colors - coat(points, 0)).abs().amax(1)
    for flank in (points[:, 0] < -0.48, points[:, 0] > 0.48):
        assert flank.sum() > 50 and errors[flank].median() < 0.05
    assert colors[:, 1].max() < 0.3  # no background


def test_a_side_that_was_seen_keeps_its_own_marks(tmp_path):
    points, colors = looks(export(tmp_path, filmed(tmp_path, [1.57, -1.57], brand=1.0)))
    assert colors[points[:, 0] > 0.48, 2].min() > 0.9 and colors[points[:, 0] < -0.48, 2].max() < 0.1


def test_the_animal_stands_upright_on_the_ground_and_its_camera_shows_the_frames(tmp_path):
    result = filmed(tmp_path, [1.0, 2.5, -2.0])
    player, origins = Player(export(tmp_path, result)), bake_texture(result).atlas.origins
    for second, wanted in enumerate(to_camera(result.shape.posed(result.pose))):
        vertices, nodes = player.vertices_at(second)["a"], {node["name"]: node for node in player.nodes_at(second)}
        assert vertices[:, 1].min() == pytest.approx(0, abs=1e-4)
        assert nodes["head"]["world"][2, 3] > 1 and nodes["tail_0"]["world"][2, 3] < -1
        in_camera = np.c_[vertices, np.ones(len(vertices))] @ np.linalg.inv(nodes["camera"]["world"])[:3].T
        assert in_camera * [1, -1, -1] == pytest.approx(wanted[origins].numpy(), abs=1e-3)

    write_glb(tmp_path / "b.glb", result.shape, result.pose, 0 * result.shape.vertices, torch.arange(3.0))
    for file in (player, Player(tmp_path / "b.glb")):
        position = file.gltf["meshes"][0]["primitives"][0]["attributes"]["POSITION"]
        assert file.read(position)[:, 1].min() == 0


def test_the_khronos_validator_accepts_the_textured_file(tmp_path):
    info = validate(export(tmp_path, filmed(tmp_path, [1.0, 2.0])))
    assert info["hasTextures"] and info["hasSkins"] and info["animationCount"] == 1


def test_a_textured_file_never_replaces_another_clips(tmp_path):
    files = textured_files([tmp_path / name for name in ("x", "X_textured", "y")])
    assert [file.name for file in files] == ["x_textured_.glb", "X_textured_textured.glb", "y_textured.glb"]
