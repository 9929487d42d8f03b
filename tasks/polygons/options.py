"""The options that are no part of the recipe: how to read the files, how to predict and what to score."""

from dataclasses import asdict, dataclass, field
from typing import Any

from common import BaseConfig, added
from tasks.polygons.predict.inference import TileConfig
from tasks.polygons.predict.polygonize import PolygonizeConfig
from tasks.polygons.predict.predictor import DATA_OPTIONS


@dataclass
class TaskConfig(BaseConfig):
    task = "polygons"
    free_options = (  # these may change at a resume, as the weights do not depend on them
        *BaseConfig.free_options,
        "val_megapixels",
        *(f"polygonize.{name}" for name in asdict(PolygonizeConfig())),
        *(f"tiles.{name}" for name in asdict(TileConfig())),
    )
    data_options = DATA_OPTIONS  # they describe these files, so `eval` and `predict` on others do not inherit them

    tiles: TileConfig = field(default_factory=TileConfig)
    polygonize: PolygonizeConfig = field(default_factory=PolygonizeConfig)
    bands: tuple[int, ...] = ()
    """The bands to read, counted from 1; red, green and blue first suits the pretrained encoder. Default: all."""
    pixel_size: float | None = None
    """Metres per pixel that the network works at; images are resampled to it. Default: the training images'."""
    finest_pixel_size: float = 0.225
    """The default pixel size is no finer than this. More detail costs time, and a crop would hold less of a house."""
    image_pixel_size: float | None = None
    """Metres per pixel of the images that have no georeference."""
    image_crs: str | None = None
    """The CRS, such as EPSG:32632, of the images that have a world file and no CRS of their own."""
    mask_values: tuple[int, ...] = ()
    """The values that mean building, in masks of several classes. The reader lists those that it finds."""
    val_megapixels: float = 6.0
    """In training, a larger validation set is scored on an even sample of this size; 0 for all, as in `eval`."""
    max_detections: int = 0
    """AP and AR count only this many of a tile's surest polygons; 0 for all. COCO's rule is 100."""
    check_images: bool = added(False, before=True)
    """Open every image of a large COCO set to index it. By default a sample is, and a bad one is skipped when drawn."""

    @staticmethod
    def present_options(options: dict[str, Any]) -> dict[str, Any]:
        """An option that is set switches off its rival, unless that is set with it. So a preset uses only one."""
        rivals: dict[str, Any] = {"val_samples": ("val_megapixels", 0.0), "val_megapixels": ("val_samples", 0)}
        rivals |= {"crops.zoom": ("crops.zoom_range", None), "crops.jitter": ("crops.colour_jitter", None)}
        return dict(rivals[name] for name in options if name in rivals) | options

    def validate(self) -> None:
        super().validate()
        self.tiles.validate()
        self.require_at_least(1e-3, "pixel_size", "image_pixel_size")
        self.require_at_least(0, "finest_pixel_size", "val_megapixels", "max_detections")
