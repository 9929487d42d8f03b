"""Writing skinned, animated binary glTF files, which Blender and web viewers open. glTF has y up and looks along -z.

file = Gltf()
skin, bones = file.skin(names, parents, joints)
file.mesh("body", skin, file.surface(vertices, faces, colors, weights))
file.animate(bones[0], "translation", file.add(seconds), positions)
file.write(path)
"""

import io
import json
import struct
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tasks.vision.images import to_rgb
from tasks.vision.raster import vertex_normals
from tasks.vision.rotations import continuous, matrix_to_quaternion

BONES_PER_VERTEX = 4  # what every viewer supports
MATTE = {"pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": 1}}  # glTF's default is metal
_COMPONENT_TYPES = {"u1": 5121, "<u4": 5125, "<f4": 5126}
_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
_VERTEX_DATA, _INDEX_DATA = 34962, 34963
_CLAMPED = {"magFilter": 9729, "minFilter": 9729, "wrapS": 33071, "wrapT": 33071}  # no mipmaps: they would mix charts

Entry = dict[str, Any]


class Gltf:
    """One scene with one animation. Entries refer to each other by their places in the file's lists."""

    def __init__(self) -> None:
        self.lists: dict[str, list[Entry]] = defaultdict(list)
        self.data = bytearray()
        self.samplers: list[Entry] = []
        self.channels: list[Entry] = []

    def append(self, kind: str, entry: Entry) -> int:
        """Put an entry into one of the lists, such as "nodes" or "materials", and give its number."""
        self.lists[kind].append(entry)
        return len(self.lists[kind]) - 1

    def add(self, values: Tensor, target: int | None = None, dtype: str = "<f4") -> int:
        """Store elements [count, ...], and give their accessor's number."""
        rows = values.detach().cpu().numpy().astype(dtype).reshape(len(values), -1)
        view = self._view(rows.tobytes(), target)
        kind = {"componentType": _COMPONENT_TYPES[dtype], "type": _TYPES[rows.shape[1]]}
        limits = {"min": rows.min(0).tolist(), "max": rows.max(0).tolist()}
        return self.append("accessors", {"bufferView": view, "count": len(rows), **kind, **limits})

    def _view(self, content: bytes, target: int | None = None) -> int:
        place = {"buffer": 0, "byteOffset": len(self.data), "byteLength": len(content)}
        self.data += content + bytes(-len(content) % 4)  # glTF wants offsets that are multiples of 4
        return self.append("bufferViews", place | ({"target": target} if target else {}))

    def skin(self, names: Sequence[str], parents: Sequence[int], joints: Tensor) -> tuple[int, list[int]]:
        """A skeleton with `joints` (J, 3) at rest: the root first, and parents before their children.

        Gives the skin's number, and each bone's node.
        """
        nodes = [self.append("nodes", {"name": names[0], "translation": joints[0].tolist()})]
        for name, parent, joint in zip(names[1:], parents[1:], joints[1:], strict=True):
            nodes.append(self.append("nodes", {"name": name, "translation": (joint - joints[parent]).tolist()}))
            self.lists["nodes"][nodes[parent]].setdefault("children", []).append(nodes[-1])
        unbind = torch.eye(4, device=joints.device).repeat(len(joints), 1, 1)
        unbind[:, 3, :3] = -joints  # matrices are stored column by column
        skin = {"joints": nodes, "skeleton": nodes[0], "inverseBindMatrices": self.add(unbind)}
        return self.append("skins", skin), nodes

    def surface(
        self, vertices: Tensor, faces: Tensor, colors: Tensor, weights: Tensor, offsets: Tensor | None = None
    ) -> Entry:
        """A matte primitive at rest. `colors` (V, 3) are sRGB, `weights` (V, J), and `offsets` morph targets."""
        primitive = self._primitive(vertices, _normals(vertices, faces), faces, weights, offsets)
        primitive["attributes"]["COLOR_0"] = self.add(colors**2.2, _VERTEX_DATA)  # glTF's colours are linear
        return primitive | {"material": self.append("materials", MATTE)}

    def textured_surface(
        self,
        vertices: Tensor,
        faces: Tensor,
        cut: tuple[Tensor, Tensor, Tensor],
        image: Tensor,
        weights: Tensor,
        offsets: Tensor,
    ) -> Entry:
        """As `surface`, with an sRGB `image` (3, H, W) in 0..1.

        `cut` is the mesh cut along the texture's seams: the vertex (W,) that each of its own copies, its faces, and
        its texture coordinates (W, 2).
        """
        origins, cut_faces, uvs = cut
        normals = _normals(vertices, faces)[origins]  # of the whole mesh, so that they agree across the seams
        primitive = self._primitive(vertices[origins], normals, cut_faces, weights[origins], offsets[:, origins])
        primitive["attributes"]["TEXCOORD_0"] = self.add(uvs, _VERTEX_DATA)
        png = io.BytesIO()
        Image.fromarray(to_rgb(image.permute(1, 2, 0).cpu().numpy())).save(png, "PNG")
        source = self.append("images", {"bufferView": self._view(png.getvalue()), "mimeType": "image/png"})
        texture = self.append("textures", {"source": source, "sampler": self.append("samplers", _CLAMPED)})
        look = MATTE["pbrMetallicRoughness"] | {"baseColorTexture": {"index": texture}}
        return primitive | {"material": self.append("materials", {"pbrMetallicRoughness": look})}

    def _primitive(
        self, vertices: Tensor, normals: Tensor, faces: Tensor, weights: Tensor, offsets: Tensor | None
    ) -> Entry:
        weights, bones = weights.topk(BONES_PER_VERTEX)
        attributes = {
            "POSITION": self.add(vertices, _VERTEX_DATA),
            "NORMAL": self.add(normals, _VERTEX_DATA),
            "JOINTS_0": self.add(bones * (weights > 0), _VERTEX_DATA, "u1"),  # an unused place must name bone 0
            "WEIGHTS_0": self.add(F.normalize(weights.clamp(min=0), p=1), _VERTEX_DATA),
        }
        primitive: Entry = {"attributes": attributes, "indices": self.add(faces.flatten(), _INDEX_DATA, "<u4")}
        if offsets is not None and len(offsets):
            primitive["targets"] = [{"POSITION": self.add(target, _VERTEX_DATA)} for target in offsets]
        return primitive

    def mesh(self, name: str, skin: int, primitive: Entry) -> int:
        """Put a surface into the scene, moved by a skin, and give its node."""
        mesh = self.append("meshes", {"name": name, "primitives": [primitive]})
        return self.append("nodes", {"name": name, "mesh": mesh, "skin": skin})

    def camera(self, field_of_view: float, aspect: float = 1, position: Sequence[float] = (0, 0, 0)) -> int:
        """`field_of_view` is from top to bottom, in radians, and `aspect` the width over the height. Gives its node."""
        lens = {"yfov": field_of_view, "aspectRatio": aspect, "znear": 0.1}
        camera = self.append("cameras", {"type": "perspective", "perspective": lens})
        return self.append("nodes", {"name": "camera", "camera": camera, "translation": list(position)})

    def animate(self, node: int, kind: str, times: int, values: Tensor, interpolation: str = "LINEAR") -> None:
        """Keys of a node's translation, scale, rotation or weights. `times` is an accessor of seconds."""
        self.channels.append({"sampler": len(self.samplers), "target": {"node": node, "path": kind}})
        self.samplers.append({"input": times, "output": self.add(values), "interpolation": interpolation})

    def turn(self, nodes: Sequence[int], times: int, rotations: Tensor) -> None:
        """Keys (T, len(nodes), 3, 3) of each node's rotation against its parent."""
        for node, quaternions in zip(nodes, continuous(matrix_to_quaternion(rotations)).unbind(1), strict=True):
            self.animate(node, "rotation", times, quaternions)

    def write(self, path: Path) -> None:
        nodes = self.lists["nodes"]
        children = {child for node in nodes for child in node.get("children", ())}
        document = {
            "asset": {"version": "2.0", "generator": "Quartet"},
            "scene": 0,
            "scenes": [{"nodes": [node for node in range(len(nodes)) if node not in children]}],
            "buffers": [{"byteLength": len(self.data)}],
            **self.lists,
        }
        if self.channels:
            document["animations"] = [{"name": "video", "samplers": self.samplers, "channels": self.channels}]
        text = json.dumps(document).encode()
        text += b" " * (-len(text) % 4)
        chunks = (
            struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(self.data), b"BIN") + self.data
        )
        path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)


def _normals(vertices: Tensor, faces: Tensor) -> Tensor:
    normals = vertex_normals(vertices[None], faces)[0]
    normals[normals.norm(dim=1) < 0.999] = normals.new_tensor([0, 1, 0])  # where every face is a sliver
    return normals
