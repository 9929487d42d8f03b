"""The files of a GIS give the same buildings as GeoJSON does, or an error that names the cause."""

import http.server
import os
import struct
import threading
import zipfile

import numpy as np
import pyogrio
import pytest
import shapely
from shapely import box
from shapely.geometry import mapping, shape

from common import UserError
from tasks.polygons.data import demo
from tasks.polygons.data.demo import ORIGIN, write_geotiff
from tasks.polygons.data.formats import ogr
from tasks.polygons.data.formats.layouts import find_scenes
from tasks.polygons.data.formats.selection import LabelConfig
from tasks.polygons.data.formats.vectors import read_polygons
from tasks.polygons.data.splits import load_data
from tests.polygons.files import areas, on_the_ground, outlines, painted, write_labels, write_layer
from tests.polygons.shapes import HOUSE, iou
from train_polygons import Config

UTM, LON_LAT = demo.CRS, "EPSG:4326"
SHED, YARD = box(75, 75, 85, 85), box(5, 75, 25, 90)  # 100 and 300 px², and the house has 1500
DRIVERS = {".gpkg": "GPKG", ".shp": "ESRI Shapefile", ".fgb": "FlatGeobuf", ".kml": "KML", ".sqlite": "SQLite"}
DRIVERS |= {".geojsonl": "GeoJSONSeq", ".gdb": "OpenFileGDB", ".geojson": "GeoJSON"}


@pytest.fixture
def town(tmp_path):
    write_geotiff(tmp_path / "town/a.tif", painted(HOUSE))
    return tmp_path / "town"


def found(*paths, **choice):
    return areas(*find_scenes(paths, labels=LabelConfig(**choice)))


def zipped(folder, archive, inside=""):
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as out:
        for path in folder.rglob("*"):
            out.write(path, inside + str(path.relative_to(folder)))
        out.writestr(f"__MACOSX/{inside}._b.shp", "junk")


@pytest.mark.parametrize("suffix", DRIVERS)
def test_each_format_found_named_and_zipped(town, tmp_path, warnings, suffix):
    path = tmp_path / f"wow! नगर/b{suffix}"
    write_layer(tmp_path / f"made/b{suffix}", [HOUSE], LON_LAT, driver=DRIVERS[suffix])
    (tmp_path / "made").rename(path.parent)
    before = {file: file.stat().st_mtime_ns for file in path.parent.rglob("*")}
    (polygon,) = outlines(*find_scenes([town / "a.tif", path]))
    assert iou(polygon, HOUSE) > 0.99
    assert found(town, path.parent) == [round(polygon.area)]
    assert {file: file.stat().st_mtime_ns for file in path.parent.rglob("*")} == before
    zipped(path.parent, town / "export.ZIP", "some folder/")
    assert found(town) == found(town / "export.ZIP") == [round(polygon.area)]
    assert not warnings.text


def test_layers_are_chosen_by_name_or_asked_for(town):
    write_layer(town / "b.gpkg", [HOUSE], layer="old")
    write_layer(town / "b.gpkg", [HOUSE.exterior.centroid], layer="trees", geometry="Point")
    assert found(town) == [1500]
    write_layer(town / "b.gpkg", [SHED], layer="Neu")
    with pytest.raises(UserError, match=r"several layers: old, Neu\. Choose with --labels\.layer"):
        found(town)
    assert found(town, layer=("neu",)) == [100]
    assert found(town, layer=("o*", "Neu")) == [100, 1500]
    with pytest.raises(UserError, match="new is not among the layers"):
        found(town, layer=("new",))
    write_layer(town / "b.gpkg", [YARD], layer="osm_buildings")
    assert found(town) == [300]


def test_an_unpacked_export_gives_only_its_buildings(town, warnings):
    write_layer(town / "gis_osm_buildings_a_free_1.shp", [HOUSE], osm_id=["1"], fclass=["building"])
    write_layer(town / "parcels.shp", [YARD])
    write_labels(town / "clipping_boundary.geojson", [on_the_ground(box(0, 0, 96, 96))])
    assert found(town) == [1500]
    assert "parcels.shp is not read" in warnings.text
    assert found(town, layer=("parcels",)) == [300]


def test_geojson_comes_first_but_not_for_another_town(town, tmp_path):
    write_labels(town / "b.geojson", [on_the_ground(HOUSE)])
    write_layer(town / "other.gpkg", [SHED])
    write_geotiff(tmp_path / "village/c.tif", painted(HOUSE), west=ORIGIN[0] + 60)
    write_layer(tmp_path / "village/d.gpkg", [box(210, 0, 230, 10)])
    assert list(map(areas, find_scenes([tmp_path]))) == [[1500], [200]]


@pytest.mark.parametrize("name", ["b.shp", "b.geojson"])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("kind = 'Gebäude'", [1500]),
        ("\"Kind\" IN ('shed', 'a\"b') OR floors > 10", [100, 1500]),
        ("floors IS NULL", [300]),
        ("\"roof:shape\" = 'flat'", [100]),
        ("kind LIKE 'SH%' -- a remark", [100]),
        ("kind = 'barn'", r"No feature .* passes .* kind \('Gebäude', 'shed'"),
        ('kind = "shed"', "single quotes"),
        ("kind = = 1", "no condition in SQL"),
        ("1); DROP TABLE features; SELECT (1", "no condition in SQL"),
    ],
)
def test_a_filter_means_the_same_in_each_format(town, name, where, expected):
    fields = {"kind": ["Gebäude", "shed", None], "floors": ["12", "2", None]}
    write_layer(town / name, [HOUSE, SHED, YARD], other_tags=[None, '"roof:shape"=>"flat"', None], **fields)
    if isinstance(expected, list):
        assert found(town, where=where) == expected
    else:
        with pytest.raises(UserError, match=expected):
            found(town, where=where)


@pytest.mark.parametrize(
    "fields",
    [
        {"osm_id": ["1", "2"], "building": ["yes", None], "sport": [None, "tennis"]},  # HOT
        {"osm_id": ["1", "2"], "fclass": ["building", "pitch"]},  # Geofabrik
        {"id": ["way/1", "way/2"], "building": ["house", None]},  # Overpass
        {"osm_way_id": ["1", "2"], "other_tags": ['"building"=>"yes"', '"sport"=>"tennis"']},  # GDAL
    ],
)
@pytest.mark.parametrize("suffix", [".shp", ".gpkg"])
def test_openstreetmap_exports_are_filtered_by_their_tag(town, fields, suffix):
    write_layer(town / f"b{suffix}", [HOUSE, SHED], **fields)
    assert found(town) == [1500]


def test_raw_openstreetmap_data(town):
    nodes, ways = [], []
    for polygon, key in ((HOUSE, "building"), (SHED, "sport"), (YARD, "landuse")):
        points = on_the_ground(polygon)["coordinates"][0][:-1]
        ids = [-len(nodes) - n - 1 for n in range(len(points))]  # JOSM counts new nodes down
        nodes += [f'<node id="{n}" lon="{x}" lat="{y}"/>' for n, (x, y) in zip(ids, points, strict=True)]
        corners = "".join(f'<nd ref="{n}"/>' for n in [*ids, ids[0]])
        ways.append(f'<way id="{len(ways) + 1}">{corners}<tag k="{key}" v="yes"/></way>')
    text = "\n".join(['<?xml version="1.0"?>', '<osm version="0.6">', *nodes, *ways, "</osm>"])
    (town / "map.osm").write_text(text)
    assert found(town) == [pytest.approx(1500, abs=3)]
    (town / "map.osm").write_text(text[:-60])
    with pytest.raises(UserError, match=r"Cannot read .*map\.osm"):
        found(town)


def test_heights_curves_and_collections(town, warnings):
    house, shed, yard = (shape(on_the_ground(polygon, UTM)) for polygon in (HOUSE, SHED, YARD))
    x, y = ORIGIN[0] + 24, ORIGIN[1] - 6
    circle = struct.pack("<BIIBII6d", 1, 10, 1, 1, 8, 3, x - 3, y, x + 3, y, x - 3, y)  # a CurvePolygon of 10 px radius
    nested = shapely.GeometryCollection([shapely.MultiPolygon([shed, yard]), shed.centroid])
    stored = np.array([shapely.to_wkb(shapely.force_3d(house, 9), flavor="iso"), circle, nested.wkb, None], object)
    pyogrio.raw.write(town / "b.gpkg", stored, [], [], geometry_type="Unknown", crs=UTM)
    assert found(town) == [100, 300, pytest.approx(314, abs=1), 1500]
    assert "1 features with no geometry skipped, 1 Point features skipped" in warnings.text


@pytest.mark.parametrize("whole", [1000, 0])
@pytest.mark.parametrize("crs", [UTM, LON_LAT, "EPSG:3857"])
def test_a_missing_crs_is_worked_out_or_asked_for(town, monkeypatch, crs, whole):
    monkeypatch.setattr(ogr, "READ_WHOLE", whole)
    write_layer(town / "b.shp", [HOUSE], crs)
    (town / "b.prj").unlink()
    if crs == "EPSG:3857":
        with pytest.raises(UserError, match=r"No label meets any image.*\.prj"):
            found(town)
        (town / "b.prj").write_text(crs)
    assert found(town) == [1500]


def test_a_large_file_is_read_only_near_the_images(town, monkeypatch):
    write_geotiff(town / "far.tif", painted(HOUSE), west=ORIGIN[0] + 3000)
    write_layer(town / "b.fgb", [box(x, 10, x + 20, 20) for x in range(0, 10_001, 200)], LON_LAT)
    monkeypatch.setattr(ogr, "READ_WHOLE", 10)
    scenes = find_scenes([town])
    assert list(map(areas, scenes)) == [[200], [200]]
    assert len(read_polygons(town / "b.fgb", UTM, [scene.raster for scene in scenes])) == 2
    assert shapely.area(read_polygons(town / "b.fgb", UTM)) == pytest.approx([18] * 51)


@pytest.mark.parametrize("name", ["b.gpkg", "b.shp", "b.fgb", "b.kml", "b.shp.zip", "b.dbf", "b.shx", "b.geojsonl"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_file_that_is_cut_short_is_refused(town, name, kept):
    whole = town / name.replace(".dbf", ".shp").replace(".shx", ".shp")
    sheds = [box(x, y, x + 5, y + 5) for x in range(0, 90, 10) for y in range(0, 90, 10)]
    write_layer(whole, sheds, LON_LAT, driver=DRIVERS.get(whole.suffix, "ESRI Shapefile"), building=["yes"] * 81)
    os.truncate(town / name, int(kept * (town / name).stat().st_size))
    with pytest.raises(UserError, match=r"b\.(gpkg|shp|fgb|kml|dbf|shx|geojsonl).* again"):
        found(town)


def test_a_shapefiles_sidecars(town, warnings):
    write_layer(town / "b.shp", [HOUSE, SHED], encoding="cp1251", name=["дом", "сарай"])
    assert found(town, where="name = 'дом'") == [1500]
    (town / "b.cpg").write_text("UTF-8")
    assert found(town) == [100, 1500]
    with pytest.raises(UserError, match="encoding"):
        found(town, where="name = 'дом'")
    (town / "b.dbf").unlink()
    assert found(town) == [100, 1500]
    assert "lacks its b.dbf" in warnings.text
    with pytest.raises(UserError, match=r"Name its \.shp"):
        found(town, town / "b.shx")
    (town / "b.shx").unlink()
    with pytest.raises(UserError, match=r"lacks its b\.shx"):
        found(town)


def test_the_index_follows_sidecars_and_options(town, tmp_path, monkeypatch):
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tasks.vision.stamps.LISTED_AGAIN", 0)  # as in a very large folder

    def indexed(**choice):
        return areas(load_data(Config(data=(town, tmp_path / "far/b.shp"), labels=LabelConfig(**choice)))[0][0])

    write_layer(tmp_path / "far/b.shp", [HOUSE, SHED], building=["yes", "hut"])
    assert (indexed(), indexed(where="building = 'hut'")) == ([100, 1500], [100])
    table = tmp_path / "far/b.dbf"
    table.write_bytes(table.read_bytes().replace(b"hut", b"no "))
    assert indexed() == [1500]


def test_no_file_makes_gdal_fetch(town):
    asked = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            asked.append(self.raw_requestline)
            return False

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/b.geojson"
        layer = f'<OGRVRTLayer name="b"><SrcDataSource>{url}</SrcDataSource></OGRVRTLayer>'
        (town / "b.gpkg").write_text(f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>")
        with pytest.raises(UserError, match=r"is no \.gpkg file"):
            found(town)
        write_labels(town / "c.ndjson", [mapping(HOUSE)], crs={"type": "link", "properties": {"href": url}})
        with pytest.raises(UserError, match=r"c\.ndjson"):
            found(town, town / "c.ndjson")
        server.shutdown()
    assert not asked
    assert pyogrio.get_gdal_config_option("GDAL_HTTP_PROXY") is None
