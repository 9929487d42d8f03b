"""Playing and checking the .glb files that prediction writes, by the rules of the glTF specification."""

import json
import os
import subprocess

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

KINDS = {5121: "u1", 5125: "<u4", 5126: "<f4"}


class Player:
    def __init__(self, path):
        raw = path.read_bytes()
        length = int.from_bytes(raw[12:16], "little")
        self.gltf, self.binary = json.loads(raw[20 : 20 + length]), raw[28 + length :]

    def read(self, number):
        accessor = self.gltf["accessors"][number]
        view = self.gltf["bufferViews"][accessor["bufferView"]]
        data = self.binary[view["byteOffset"] :][: view["byteLength"]]
        return np.frombuffer(data, KINDS[accessor["componentType"]]).reshape(accessor["count"], -1)

    def nodes_at(self, seconds):
        """The nodes at the last key up to this time, each with its matrix under "world"."""
        (animation,), nodes = self.gltf["animations"], [dict(node) for node in self.gltf["nodes"]]
        for channel in animation["channels"]:
            sampler = animation["samplers"][channel["sampler"]]
            times = self.read(sampler["input"])[:, 0]
            keys = self.read(sampler["output"]).reshape(len(times), -1)
            nodes[channel["target"]["node"]][channel["target"]["path"]] = keys[max(0, sum(times < seconds + 1e-4) - 1)]

        def place(node, parent):
            local, turn = np.eye(4), Rotation.from_quat(np.array(node.get("rotation", [0, 0, 0, 1]))).as_matrix()
            local[:3] = np.c_[turn * node.get("scale", 1), node.get("translation", np.zeros(3))]
            node["world"] = parent @ local
            for child in node.get("children", ()):
                place(nodes[child], node["world"])

        for root in self.gltf["scenes"][0]["nodes"]:
            place(nodes[root], np.eye(4))
        return nodes

    def vertices_at(self, seconds):
        """Those of each skinned mesh, by its name."""
        nodes, meshes = self.nodes_at(seconds), {}
        for node in (node for node in nodes if "mesh" in node):
            skin, (primitive,) = self.gltf["skins"][node["skin"]], self.gltf["meshes"][node["mesh"]]["primitives"]
            unbind = self.read(skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT
            bones = np.stack([nodes[joint]["world"] for joint in skin["joints"]]) @ unbind
            rest, joints, weights = (
                self.read(primitive["attributes"][key]) for key in ("POSITION", "JOINTS_0", "WEIGHTS_0")
            )
            for weight, target in zip(node.get("weights", ()), primitive.get("targets", ()), strict=True):
                rest = rest + weight * self.read(target["POSITION"])
            meshes[node["name"]] = np.einsum(
                "vk,vkij,vj->vi", weights, bones[joints, :3], np.c_[rest, np.ones(len(rest))]
            )
        return meshes


def validate(path):
    """Khronos's validator finds neither error nor warning. Gives what it says of the file's contents."""
    folder = os.environ.get("QUARTET_GLTF_VALIDATOR")
    if not folder:
        pytest.skip("QUARTET_GLTF_VALIDATOR, a folder whose node_modules holds gltf-validator, is not set")
    program = """require('gltf-validator').validateBytes(new Uint8Array(require('fs').readFileSync(process.argv[1])))
        .then(report => console.log(JSON.stringify(report)))"""
    report = json.loads(subprocess.check_output(["node", "-e", program, path], cwd=folder))
    assert report["issues"]["numErrors"] == report["issues"]["numWarnings"] == 0, report["issues"]["messages"][:5]
    return report["info"]
