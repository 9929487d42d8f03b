"""A trained model, ready to outline the buildings in an array, an image file or a town of adjoining files."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from common import UserError, Weights
from tasks.polygons.data.formats.layouts import find_scenes, image_crs
from tasks.polygons.data.formats.mosaic import Mosaic, groups_of, mosaic_of
from tasks.polygons.data.formats.rasters import Raster, array_as_raster, open_raster
from tasks.polygons.data.formats.tile_names import TileScheme, place_tiles
from tasks.polygons.data.imagery import Imagery, View, warn_once
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.model.network import FrameFieldNet, ModelConfig
from tasks.polygons.predict.inference import TileConfig, all_of
from tasks.polygons.predict.polygonize import Buildings, PolygonizeConfig
from tasks.polygons.predict.selection import OutputConfig, Selection
from tasks.polygons.predict.sweep import MapWriter, sweep
from tasks.vision.files import require_path
from tasks.vision.predicting import Device, open_weights, predict_config, restore

# These describe the training files, so other images do not inherit them.
DATA_OPTIONS = ("bands", "image_pixel_size", "image_crs", "mask_values", "tile_names", "area", "output")
AREA_MARGIN = 192  # px beyond the area that are predicted, so that the buildings on its border are whole

Image = Path | str | np.ndarray | Raster | Sequence[Path | str]


@dataclass
class PredictConfig:
    """The script's options that prediction needs. Its Config explains them."""

    model: ModelConfig = field(default_factory=ModelConfig)
    tiles: TileConfig = field(default_factory=TileConfig)
    polygonize: PolygonizeConfig = field(default_factory=PolygonizeConfig)
    bands: tuple[int, ...] = ()
    pixel_size: float | None = None
    image_pixel_size: float | None = None
    image_crs: str | None = None
    tile_names: TileScheme = "xyz"
    area: Path | None = None
    output: OutputConfig = field(default_factory=OutputConfig)

    def __post_init__(self) -> None:
        for name in ("pixel_size", "image_pixel_size"):
            if (metres := getattr(self, name)) is not None and not 0 < metres < float("inf"):
                raise UserError(f"{name} is in metres per pixel, and must be above 0, not {metres}.")

    @classmethod
    def of(cls, cfg: object) -> "PredictConfig":
        """The options of the same names in the script's Config. A copy of an older script lacks some."""
        return cls(**{option.name: getattr(cfg, option.name) for option in fields(cls) if hasattr(cfg, option.name)})


@dataclass
class Prediction:
    """The N buildings of one image or town. They are valid, do not overlap, and keep courtyards as holes."""

    polygons: np.ndarray  # (N,) shapely polygons in the input's pixels: x right and y down from its top-left corner
    scores: np.ndarray  # (N,) how sure the model is of each, from 0 to 1
    raster: Raster  # the input's `shape`, and its `transform`, `crs` and `pixel_size` if it has them

    @property
    def lon_lat(self) -> np.ndarray:
        """The polygons (N,) in degrees of WGS 84, longitude first."""
        if self.raster.crs is None:
            raise UserError("The image has no georeference, so its buildings have only pixels. Use `polygons`.")
        return shapely.transform(self.polygons, self.raster.to_lon_lat)


def trained_imagery(weights: Weights, config: PredictConfig) -> Imagery:
    """What the trained network takes as input."""
    return Imagery.from_json(weights.facts).adapted(config.bands, config.pixel_size)


class Predictor:
    def __init__(self, model: FrameFieldNet, config: PredictConfig, weights: Weights) -> None:
        self.model, self.config, self.imagery = model.eval(), config, trained_imagery(weights, config)

    @classmethod
    def load(
        cls, checkpoint: Path | str, device: Device = None, mixed_precision: str | None = None, **options: Any
    ) -> Self:
        """From a run folder, a checkpoint folder or a weights file. `options` are fields of `PredictConfig`."""
        weights = open_weights(checkpoint, "polygons")
        config = predict_config(PredictConfig, weights, options, DATA_OPTIONS)
        bands = len(trained_imagery(weights, config).bands)
        build = partial(FrameFieldNet, config.model, bands, weights.facts.get("backbone"))
        return cls(restore(build, weights, device, mixed_precision), config, weights)

    def __call__(self, image: Image) -> Prediction:
        """The buildings in an image file of any size, or in an array (H, W), (H, W, bands) or (bands, H, W).

        An array holds values as the training images did, with red, green and blue first. It has the model's metres
        per pixel, unless `config.image_pixel_size` says otherwise. A folder or a list of files that adjoin or overlap
        is taken as one image.
        """
        with self._opened(image) as opened:
            raster = self.placed(opened)
            polygons, scores = all_of(self.buildings(self.view(raster), self.selection([raster])))
        return Prediction(polygons, scores, raster)

    def placed(self, raster: Raster) -> Raster:
        """With the CRS and the pixel size that the options give to images without their own."""
        return raster.assuming(image_crs(self.config.image_crs), self.config.image_pixel_size)

    def towns(self, rasters: Sequence[Raster]) -> list[list[int]]:
        """The numbers of the files that are predicted together."""
        return groups_of(rasters, kind=lambda raster: (raster.dtype, len(set(self.imagery.bands_of(raster)))))

    def view(self, raster: Raster) -> View:
        """A lone file is read as a mosaic too, so that cutting it into several changes no pixel."""
        return View(raster if raster.crs is None or isinstance(raster, Mosaic) else mosaic_of([raster]), self.imagery)

    def selection(self, rasters: Sequence[Raster]) -> Selection:
        return Selection(self.config.output, self.config.area, rasters, self.imagery.pixel_size)

    def buildings(self, view: View, selection: Selection, write_maps: MapWriter | None = None) -> Iterator[Buildings]:
        """The selected buildings, a few at a time, in the pixels of the view's raster."""
        raster = view.raster
        ground = raster.ground if isinstance(raster, Mosaic) else shapely.box(*raster.box)
        if (area := selection.area_over(raster)) is not None:
            ground &= area.buffer(AREA_MARGIN / view.scale.min(), quad_segs=2)
        ground = shapely.transform(ground, lambda xy: xy * view.scale)
        try:
            for found in sweep(self.model, view, ground, self.config.tiles, self.config.polygonize, write_maps):
                yield selection.keep(Buildings(view.to_file_pixels(found.polygons), found.scores), raster, area)
        finally:
            view.forget()

    def _opened(self, image: Any) -> AbstractContextManager[Raster]:
        if isinstance(image, Raster):
            return nullcontext(image)
        if isinstance(image, torch.Tensor):
            image = image.detach().cpu().numpy()
        if isinstance(image, str | Path):
            path = require_path(Path(image).expanduser())
            return nullcontext(self._town([path]) if path.is_dir() else self._file(path))
        if isinstance(image, list | tuple):
            if not image or not all(isinstance(item, str | Path) for item in image):
                raise UserError("The predictor takes one image, or the paths of a town's files. Call it on each array.")
            return nullcontext(self._town([Path(item).expanduser() for item in image]))
        return array_as_raster(np.asanyarray(image))

    def _file(self, path: Path) -> Raster:
        (raster,) = place_tiles([open_raster(path)], self.config.tile_names)
        for doubt in raster.doubts:
            warn_once(f"Some images have {doubt}.")
        return raster

    def _town(self, paths: list[Path]) -> Raster:
        scenes = find_scenes(paths, need_labels=False, crs=self.config.image_crs, tile_names=self.config.tile_names)
        rasters = [scene.raster for scene in scenes]
        if len(towns := self.towns(rasters)) > 1:
            one, other = (rasters[town[0]].path for town in towns[:2])
            raise UserError(
                f"The files are not one image: {one} and {other} lie apart, or have no georeference. "
                "Call the predictor on each town, or use --mode predict."
            )
        return mosaic_of(rasters) if len(rasters) > 1 else rasters[0]
