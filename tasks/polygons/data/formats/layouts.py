"""Finding images and their labels in folders as people have them."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from common import Skipped, UserError
from tasks.polygons.data.formats.coco import coco_scenes, compact, is_coco
from tasks.polygons.data.formats.crs import parse_crs
from tasks.polygons.data.formats.geojson import is_geojson
from tasks.polygons.data.formats.listing import LABEL_SUFFIXES as LABEL_SUFFIXES
from tasks.polygons.data.formats.listing import MASK_FOLDERS as MASK_FOLDERS
from tasks.polygons.data.formats.listing import SPACENET_PRODUCTS as SPACENET_PRODUCTS
from tasks.polygons.data.formats.listing import Files, file_groups, no_images
from tasks.polygons.data.formats.masks import mask_scenes
from tasks.polygons.data.formats.ogr import GIS_SUFFIXES
from tasks.polygons.data.formats.pairing import MASK_ENDING as MASK_ENDING
from tasks.polygons.data.formats.pairing import pair_by_name
from tasks.polygons.data.formats.placement import Footprints, MapFile, vector_scenes
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.formats.selection import LabelConfig, Selection
from tasks.polygons.data.formats.tile_names import TileScheme, place_tiles, without_covered_tiles
from tasks.polygons.data.formats.vectors import AREA_LAYER, how_to_convert, layers_of, named_as_buildings, read_labels
from tasks.polygons.data.records import PLAIN_READER, Notes, Outlines, Reader, Scene, any_building, open_rasters
from tasks.vision.text import read_json

log = logging.getLogger("quartet")

MAX_COVERAGE = 0.95  # of the ground. No town is built up so densely.


@dataclass(frozen=True)
class _Options:
    need_labels: bool
    crs: Any
    mask_values: Sequence[int]
    reader: Reader
    labels: LabelConfig
    tile_names: TileScheme


def find_scenes(
    paths: Sequence[Path],
    need_labels: bool = True,
    pixel_size: float | None = None,
    crs: str | None = None,
    mask_values: Sequence[int] = (),
    reader: Reader = PLAIN_READER,
    labels: LabelConfig | None = None,
    area: Path | None = None,
    tile_names: TileScheme = "off",
) -> list[Scene]:
    """The images under the paths, with their labels. Label files and mask folders among the paths label the others.

    `pixel_size`, in metres, is for the images that have no georeference, and `crs` for those with only a world file.
    The file of the `area` may lie among the labels, and is not taken for them.
    """
    options = _Options(need_labels, image_crs(crs), mask_values, reader, labels or LabelConfig(), tile_names)
    ignored = area if area and need_labels and len(layers_of(area)) < 2 else None  # another layer may be the labels
    groups = file_groups(paths, need_labels, ignored)
    scenes = [scene for source, files in groups for scene in _read(source, files, options)]
    first: dict[str, Scene] = {}
    for path, scene in zip(real_paths(scenes), scenes, strict=True):
        first.setdefault(path, scene)
    if len(first) < len(scenes):
        log.warning(f"{len(scenes) - len(first)} images are listed more than once: each is used once.")
    scenes = list(first.values())
    if pixel_size:
        scenes = [replace(scene, raster=scene.raster.assuming(pixel_size=pixel_size)) for scene in scenes]

    doubts = Counter(doubt for scene in scenes for doubt in scene.raster.doubts)
    doubts["a world file but no CRS. Give theirs with --image_crs"] = sum(
        scene.raster.transform is not None and scene.raster.crs is None for scene in scenes
    )
    for doubt, count in (+doubts).items():
        log.warning(f"{count} of {len(scenes)} images have {doubt}.")
    return scenes


def real_paths(scenes: Iterable[Scene]) -> list[str]:
    """Where the scenes' images are, through any links. Each folder is looked up once."""
    real_folder = cache(os.path.realpath)
    found = []
    for scene in scenes:
        folder, name = os.path.split(path := scene.raster.path)
        found.append(os.path.realpath(path) if path.is_symlink() else f"{real_folder(folder).rstrip('/')}/{name}")
    return found


def image_crs(option: str | None) -> Any:
    """The CRS that --image_crs names, if it is given."""
    try:
        return parse_crs(option) if option else None
    except ValueError:
        raise UserError(f"--image_crs {option} is no known CRS. Give a code such as EPSG:32632, or WKT.") from None


def _read(source: str, files: Files, options: _Options) -> list[Scene]:
    if not files.images:
        masks = f" Files such as {files.masks[0]} are masks, going by their names." if files.masks else ""
        raise UserError(no_images(source) + masks)
    skipped, notes = Skipped(source), Notes()
    suffixes = LABEL_SUFFIXES if options.need_labels else (".json",)
    documents = {path: read_json(path, compact) for path in files.labels if path.suffix.lower() in suffixes}
    cocos = {path: document for path, document in documents.items() if is_coco(document)}
    geojsons = {path: document for path, document in documents.items() if is_geojson(document)}
    for path, document in documents.items():
        other_gis_json = isinstance(document, dict) and ("spatialReference" in document or "arcs" in document)
        if path not in cocos and path not in geojsons and (other_gis_json or path.suffix.lower() == ".geojson"):
            files.vectors.append(path)

    scenes, images, used = [], files.images, []
    for path, document in cocos.items():
        scenes += coco_scenes(path, document, images, options.need_labels, skipped, notes, options.crs, options.reader)
    if cocos:
        if (unlisted := len(images) - len(scenes) - len(skipped)) > 0:
            log.warning(f"{source}: the COCO file does not list {unlisted} of the images, which are not used.")
        named = [path for path in files.labels if path not in documents]
        if options.need_labels and (unused := [*geojsons, *named, *files.masks]):
            log.warning(f"{source}: the labels are COCO's, so {len(unused)} files such as {unused[0]} are not used.")
        scenes = _as_map_tiles(scenes, options.tile_names)
    elif not options.need_labels:
        scenes = [Scene(raster) for raster in place_tiles(_open(files, options, skipped), options.tile_names)]
        if files.masks:
            log.info(f"{source}: {len(files.masks)} files such as {files.masks[0].name} are taken for masks.")
    elif (used := _vector_labels(files, list(geojsons), options.labels)) or files.masks:
        scenes = _labelled_scenes(files, {path: geojsons.get(path) for path in used}, options, skipped, notes)
    else:
        raise UserError(f"{source} has images but no labels. {_what_to_add(files)}")

    if options.need_labels:
        _name_unread(source, files, used, options.labels)
    skipped.report(len(scenes))
    if notes := +notes:
        log.warning(f"{source}: " + ", ".join(f"{count} {what}" for what, count in notes.items()))
    _refuse_full_coverage(source, scenes)
    return scenes


def _open(files: Files, options: _Options, skipped: Skipped) -> list[Raster]:
    return open_rasters(without_covered_tiles(files.images, options.tile_names), skipped, options.crs, options.reader)


def _as_map_tiles(scenes: list[Scene], scheme: TileScheme) -> list[Scene]:
    rasters = place_tiles([scene.raster for scene in scenes], scheme)
    return [s if s.raster is raster else replace(s, raster=raster) for s, raster in zip(scenes, rasters, strict=True)]


def _vector_labels(files: Files, geojsons: list[Path], choice: LabelConfig) -> list[Path]:
    """The vector files to read. Those of a GIS that were only found give way to the other labels of their folder."""
    named = [path for path in files.labels if path.suffix.lower() in GIS_SUFFIXES]
    found = [path for path in files.vectors if path.suffix.lower() in GIS_SUFFIXES]
    if found and geojsons and all(AREA_LAYER.search(path.stem) for path in geojsons):
        likely = named_as_buildings(geojsons + found, lambda path: path.stem)
        geojsons = [path for path in geojsons if path in likely]  # HOT's exports come with their boundary
    rivals = geojsons + named + files.masks
    if found and rivals and not choice.layer:
        labelled = {folder for path in rivals for folder in path.parents}
        towns = {folder for path in files.images for folder in path.parents} - labelled
        above = {path.parent for path in rivals}
        found = [path for path in found if path.parent in towns and above.isdisjoint(path.parents)]

    by_folder: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in sorted(found, key=lambda path: GIS_SUFFIXES.index(path.suffix.lower())):
        by_folder[path.parent].setdefault(_bare_name(path), path)  # a.zip beside a.shp is a copy
    for folder in by_folder.values():
        own = list(folder.values())
        named += own if choice.layer else named_as_buildings(own, lambda path: path.stem)
    return geojsons + named


def _bare_name(path: Path) -> str:
    """`a` for a.shp, a.shp.zip and a.osm.pbf."""
    return Path(path.stem).stem if path.stem.lower().endswith(GIS_SUFFIXES) else path.stem


def _name_unread(source: str, files: Files, used: list[Path], choice: LabelConfig) -> None:
    copies = {_bare_name(path) for path in used + files.labels if path in used or path not in files.vectors}
    unread = [path for path in files.vectors if _bare_name(path) not in copies]
    if unread and unread[0].suffix.lower() in GIS_SUFFIXES:
        others = f", nor are {len(unread) - 1} more files" if len(unread) > 1 else ""
        log.warning(
            f"{unread[0]} is not read{others}, as other labels come first. --data can name it after the images."
        )
    elif unread:
        log.warning(how_to_convert(unread[0]))
    if (choice.layer or choice.where) and not used:
        log.warning(f"{source} has no vector labels, so --labels.layer and --labels.where do not apply to it.")


def _labelled_scenes(
    files: Files, documents: dict[Path, Any], options: _Options, skipped: Skipped, notes: Notes
) -> list[Scene]:
    """From masks or vector files. If there are both, an image takes its mask only if no file has outlines for it.

    `documents` has the content of each GeoJSON file, and None for each other vector file.
    """
    rasters = _open(files, options, skipped)
    if not documents:
        scenes = mask_scenes(files.masks, rasters, skipped, options.mask_values, options.reader)
        return _as_map_tiles(scenes, options.tile_names)
    placed = place_tiles(rasters, options.tile_names)
    selection = Selection(options.labels.layer, options.labels.where)
    vectors = read_labels(documents, Footprints(placed), selection, notes)
    in_pixels = placed != rasters and _are_in_pixels(vectors, placed, rasters)
    rasters = rasters if in_pixels else placed

    masked = pair_by_name([raster.path for raster in rasters], files.masks)
    if masked:
        trial = vector_scenes(vectors, rasters, Skipped("trial"), Notes())
        outlined = {scene.raster.path for scene in trial if any_building([scene])}
        masked = {path: index for path, index in masked.items() if path not in outlined}
    if unused := len(files.masks) - len(masked):
        notes["masks not used, as GeoJSON comes first"] += unused
    unmasked = [raster for raster in rasters if raster.path not in masked]
    scenes = vector_scenes(vectors, unmasked, skipped, notes, options.reader)
    masks, rasters = [files.masks[index] for index in masked.values()], [r for r in rasters if r.path in masked]
    scenes += mask_scenes(masks, rasters, skipped, options.mask_values, options.reader)
    return _as_map_tiles(scenes, options.tile_names) if in_pixels else scenes


def _are_in_pixels(vectors: list[MapFile], tiles: list[Raster], unplaced: list[Raster]) -> bool:
    """Whether the labels of images that are named as map tiles miss them on the map, and fit them as pixels."""
    filled = [file for file in vectors if len(file.polygons)]
    on_the_map, in_pixels = Footprints(tiles), Footprints([r for r in unplaced if r.transform is None][:1])
    return not any(file.place(on_the_map) for file in filled) and any(file.place(in_pixels) for file in filled)


def _refuse_full_coverage(source: str, scenes: list[Scene]) -> None:
    outlined = [(scene.raster.shape, scene.labels) for scene in scenes if isinstance(scene.labels, Outlines)]
    ground = sum(height * width for (height, width), _ in outlined)
    built = sum(labels.area for _, labels in outlined)
    if built > MAX_COVERAGE * ground:
        raise UserError(
            f"{source}: the labels add up to {built / ground:.1%} of the ground, so they are not all buildings. "
            "Remove the outlines of land use, parcels or the mapped area, or name the buildings' file in --data."
        )


def _what_to_add(files: Files) -> str:
    if files.vectors:
        return how_to_convert(files.vectors[0])
    unknown = f"{files.labels[0]} is neither COCO nor GeoJSON. " if files.labels else ""
    return (
        f"{unknown}Add a COCO .json file, a .geojson, .gpkg or .shp file (one for all images or one each), "
        "or a folder `gt` or `masks` of mask images named like the images."
    )
