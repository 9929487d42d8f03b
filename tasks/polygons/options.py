"""The options that are no part of the recipe: how to read the files, how to predict and what to score."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from common import BaseConfig, UserError, added, config_from
from common.weights import read_header
from tasks.polygons.data.formats.selection import LabelConfig
from tasks.polygons.data.formats.tile_names import TileScheme
from tasks.polygons.model.network import ModelConfig
from tasks.polygons.predict.inference import TileConfig
from tasks.polygons.predict.polygonize import PolygonizeConfig
from tasks.polygons.predict.predictor import DATA_OPTIONS, PredictConfig
from tasks.polygons.predict.selection import OutputConfig


@dataclass
class TaskConfig(BaseConfig):
    task = "polygons"
    free_options = (  # these may change at a resume, as the weights do not depend on them
        *BaseConfig.free_options,
        "val_megapixels",
        *(f"polygonize.{name}" for name in asdict(PolygonizeConfig())),
        *(f"tiles.{name}" for name in asdict(TileConfig())),
        *(f"output.{name}" for name in asdict(OutputConfig())),
    )
    # These describe the training files, so `eval` and `predict` on others do not inherit them.
    data_options = (*DATA_OPTIONS, "labels")
    input_options = (*BaseConfig.input_options, "area")

    tiles: TileConfig = field(default_factory=lambda: TileConfig(zooms=(0.75, 1.33)))
    polygonize: PolygonizeConfig = field(default_factory=PolygonizeConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    labels: LabelConfig = field(default_factory=LabelConfig)
    area: Path | None = None
    """A vector file of where the labels are complete; other ground is not used. In `predict`: where to predict."""
    mosaic: bool = added(True, before=False)
    """Train on georeferenced files that adjoin or overlap as one image, so that crops go across their seams."""
    tile_names: TileScheme = added("xyz", before="off")  # noqa: RUF009
    """How files named as map tiles (z/x/y.png, OAM-x-y-z.png) are georeferenced. TMS counts rows from the south."""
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
        if self.mode == "predict" and self.given_options and "area" not in self.given_options:
            self.area = None  # the unmapped rest of the training images is what people most want predicted
        self.tiles.validate()
        self.require_at_least(1e-3, "pixel_size", "image_pixel_size")
        self.require_at_least(0, "finest_pixel_size", "val_megapixels", "max_detections")


def with_trained_decoder(model: ModelConfig, cfg: BaseConfig) -> ModelConfig:
    """With --init_from, the decoder's shape defaults to that of those weights, so that all of them are used."""
    if cfg.init_from is None or "init_from" not in cfg.given_options:
        return model
    try:
        trained = config_from(PredictConfig, read_header(cfg.init_from, cfg.task)["config"]).model
    except UserError:  # they are another model's weights, or it is a fault that Run reports
        return model
    if (trained.backbone, trained.unet) != (model.backbone, model.unet):
        return model
    unset = [name for name in ("widths", "quarter_heads") if f"model.{name}" not in cfg.given_options]
    return replace(model, **{name: getattr(trained, name) for name in unset})
