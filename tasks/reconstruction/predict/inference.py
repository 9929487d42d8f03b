"""A trained model on whole clips: the feed-forward reconstruction, and its refinement against the masks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from common import heartbeat
from tasks.reconstruction.batch import Batch, Rendering
from tasks.reconstruction.data.dataset import as_batch, load_crop, stack
from tasks.reconstruction.data.features import DESCRIBED_FRAMES, FeatureStore, LiveFeatures, evenly
from tasks.reconstruction.data.records import Frame
from tasks.reconstruction.geometry.rendering import Pose, RestShape, to_screen
from tasks.reconstruction.model.network import AnimalModel
from tasks.reconstruction.model.stages import Stage
from tasks.reconstruction.predict.gait import swapped_legs, traded
from tasks.vision.raster import coverage

CHUNK = 16  # frames at a time, so that a video of any length fits in memory
REFINE_RATE = 0.02
FitLoss = Callable[[Rendering, Batch, int], Tensor]  # of a rendering, its frames, and the length of their window


@dataclass
class Reconstruction:
    """One mesh, and its pose in each of some frames."""

    frames: Sequence[Frame]
    shape: RestShape
    pose: Pose

    def screen(self, frames: slice | list[int], size: int) -> Tensor:
        return to_screen(self.shape.posed(self.pose[frames]), size)

    def masks(self, frames: slice, size: int) -> Tensor:
        return coverage(self.screen(frames, size), self.shape.faces, (size, size))

    def frame_mask(self, index: int) -> np.ndarray:
        """The silhouette [H, W] in one frame, at its image's size."""
        heartbeat()
        frame = self.frames[index]
        screen = self.screen([index], frame.box.side)
        screen += screen.new_tensor([frame.box.left, frame.box.top, 0])
        return coverage(screen, self.shape.faces, frame.size())[0].cpu().numpy()


Refiner = Callable[[Reconstruction], Reconstruction]


@dataclass
class Reconstructor:
    """`store` holds the frames' features. Only a model of several species needs them."""

    model: AnimalModel
    store: FeatureStore | LiveFeatures | None = None

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def batches(self, frames: Sequence[Frame], size: int, features: bool = False) -> Iterator[tuple[slice, Batch]]:
        """The frames' crops, a chunk at a time, each with its place among them."""
        for first in range(0, len(frames), CHUNK):
            heartbeat()
            part, store = slice(first, first + CHUNK), self.store if features else None
            crops = stack([load_crop(frame, store, self.model.cfg.input_size, size) for frame in frames[part]])
            yield part, as_batch(crops, self.device)

    @torch.no_grad()
    def __call__(self, frames: Sequence[Frame], shape: RestShape | None = None, video: bool = True) -> Reconstruction:
        """The frames of one animal, from a `video` or not. Unless it is given, its shape is chosen by them alone."""
        model = self.model
        if shape is None:
            shape = model.rest_shape(self._descriptors(frames), Stage())
        poses = []
        for _, batch in self.batches(frames, model.cfg.input_size):
            pose, _ = model.estimate_pose(model.see(batch["input"]), shape, batch, Stage())
            poses.append(model.corrected(shape, pose, batch["input"][:, 3])[0])
        pose = Pose.cat(poses)
        if video and model.cfg.steadies_legs:
            self._steady_legs(frames, shape, pose)
        return Reconstruction(frames, *model.deformed(shape, pose, most=model.cfg.deformations))

    def _steady_legs(self, frames: Sequence[Frame], shape: RestShape, pose: Pose) -> None:
        """Trade left and right in `pose` where the motion asks for it, and lay those frames on their masks again."""
        trades = swapped_legs(shape.skeleton, pose, [frame.number for frame in frames])
        chosen = trades.any(1).nonzero()[:, 0].tolist()
        for part, batch in self.batches([frames[index] for index in chosen], self.model.cfg.input_size):
            other = traded(shape.skeleton, pose[chosen[part]], trades[chosen[part]], self.model.articulator.limits)
            pose.put(chosen[part], self.model.corrected(shape, other, batch["input"][:, 3])[0])

    def _descriptors(self, frames: Sequence[Frame]) -> Tensor:
        """What the bank is asked with."""
        if self.model.cfg.bank == "class_token":
            batches = self.batches(evenly(frames, DESCRIBED_FRAMES), self.model.cfg.input_size)
            return torch.cat([self.model.see(batch["input"]).summary for _, batch in batches])
        return (torch.from_numpy(self.store.descriptors(frames)) if self.store else torch.empty(0)).to(self.device)

    @torch.enable_grad()
    def refine(self, start: Reconstruction, loss: FitLoss, steps: int) -> Reconstruction:
        """Descend `loss(outputs, batch, window)` on each frame's pose and deformation. The model stays as it is."""
        size, limits, poses = self.model.cfg.render_size, self.model.articulator.limits, []
        for part, batch in self.batches(start.frames, size, features=True):
            names = ("view", "position", "joints", "deformation")
            free = {name: getattr(start.pose[part], name).clone().requires_grad_() for name in names}
            pose = replace(start.pose[part], **free)
            optimizer = torch.optim.Adam(free.values())
            for step in range(steps):
                heartbeat()
                optimizer.param_groups[0]["lr"] = REFINE_RATE * (1 - step / steps)
                optimizer.zero_grad()
                loss(self.model.render(start.shape, pose, size), batch, len(pose)).backward(inputs=list(free.values()))
                optimizer.step()
                pose.joints.detach().clamp_(-limits, limits)
            poses.append(replace(pose, **{name: value.detach() for name, value in free.items()}))
        return replace(start, pose=Pose.cat(poses))
