"""Tests of georeferencing and of the JSON, CSV and GeoJSON writers."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint

from s2anet.datasets.images.georeference import Georeference
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError
from s2anet.evaluation.results.map_layers import write_geojson
from s2anet.evaluation.results.tables import write_csv, write_json
from s2anet.structures.boxes import boxes_to_polygons
from s2anet.structures.records import SourceImage
from s2anet.utils.filesystem import stage_directory
from tests.support.rasters import UTM, write_tiff
from tests.support.readers_detections import build_quad_detections

pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul")  # older affine has only *


def make_prediction(polygons, georeference=None, name="ship", image="a.tif"):
    count = len(polygons)
    detections = build_quad_detections(
        polygons, np.full(count, name), np.full(count, 0.9, dtype=np.float32)
    )
    lon_lat = georeference.to_lon_lat(polygons) if georeference else None
    return replace(detections, image=SourceImage(Path(image), 100, 80), lon_lat=lon_lat)


def read_layer(path):
    meta, _, geometry, columns = pyogrio.raw.read(path)
    assert meta["crs"] == "EPSG:4326"
    return shapely.from_wkb(geometry), dict(zip(meta["fields"], columns, strict=True))


def make_ship_corners(lon, lat, bearing, crs):
    """Return a 120 x 30 m rectangle in `crs`, built in a local equidistant projection."""
    corners = boxes_to_polygons([[0, 0, 120, 30, np.radians(90 - bearing)]])[0]
    local = f"+proj=aeqd +lon_0={lon} +lat_0={lat} +datum=WGS84"
    return np.column_stack(warp.transform(local, crs, *corners.T))


@pytest.mark.parametrize("bearing", [0, 35, 90, 150])
@pytest.mark.parametrize(
    ("crs", "lon", "lat", "pixel"),
    [
        ("EPSG:32631", 5.9, 52, Affine.scale(0.5, -0.5)),  # grid north is 2 degrees off
        ("EPSG:32723", -44, -23, Affine.rotation(31) * Affine.scale(0.5, -2)),
        ("EPSG:32631", 3, 10, Affine.scale(1, 1)),  # south up
        ("EPSG:4326", 15, 78, Affine.scale(1e-5, -1e-5)),  # the long side is short in pixels
        ("EPSG:3857", 25, 60, Affine.scale(1, -1)),  # one unit is half a meter at this latitude
        ("EPSG:2263", -74, 40.7, Affine.scale(2, -2)),  # in feet
        ("EPSG:3031", 100, -89, Affine.scale(1, -1)),
    ],
)
def test_geojson_reports_ground_size_and_bearing(tmp_path, crs, lon, lat, pixel, bearing):
    corners = make_ship_corners(lon, lat, bearing, crs)
    transform = Affine.translation(*corners[0]) * pixel * Affine.translation(-39_000, -20_000)
    path = write_tiff(tmp_path / "a.tif", np.ones((2, 2), "u1"), crs=crs, transform=transform)
    with open_raster(path) as raster:
        polygons = np.array([[~transform * corner for corner in corners.tolist()]])
        write_geojson(
            tmp_path / "a.geojson", [make_prediction(polygons, raster.read_georeference())]
        )

    (shape,), fields = read_layer(tmp_path / "a.geojson")
    assert (fields["class"][0], fields["score"][0], fields["image"][0]) == ("ship", 0.9, "a.tif")
    assert [fields["length_m"][0], fields["width_m"][0]] == pytest.approx([120, 30], abs=0.002)
    assert 0 <= fields["bearing_deg"][0] < 180
    assert (fields["bearing_deg"][0] - bearing + 90) % 180 == pytest.approx(90, abs=0.01)
    assert [fields["lon"][0], fields["lat"][0]] == pytest.approx([lon, lat], abs=1e-5)
    expected = shapely.Polygon(make_ship_corners(lon, lat, bearing, "EPSG:4326"))
    assert shape.exterior.is_ccw and shape.hausdorff_distance(expected) < 1e-8


@pytest.mark.parametrize("crs", ["EPSG:32660", "EPSG:4326"])
def test_geojson_splits_polygon_at_antimeridian(tmp_path, crs):
    corners = make_ship_corners(180, -17, 70, crs)
    if crs == "EPSG:4326":
        corners[:, 0] %= 360
    georeference = Georeference(Affine.identity(), rasterio.CRS.from_string(crs))
    write_geojson(tmp_path / "a.geojson", [make_prediction(corners[None], georeference)])
    (shape,), fields = read_layer(tmp_path / "a.geojson")
    assert shape.is_valid and shape.bounds[::2] == (-180, 180)
    assert [part.exterior.is_ccw for part in shape.geoms] == [True, True]
    assert shape.area * 111_000**2 * np.cos(np.radians(17)) == pytest.approx(120 * 30, rel=0.01)
    assert fields["length_m"][0] == pytest.approx(120) and abs(fields["lon"][0]) > 179.999


def test_georeference_uses_control_points_and_ignores_incomplete_metadata(tmp_path):
    pixels, corners = np.ones((8, 8), "u1"), [(0, 0), (8, 0), (8, 8), (0, 8)]
    points = [GroundControlPoint(y, x, 10 + x / 100, 50 - y / 50) for x, y in corners]
    with open_raster(
        write_tiff(tmp_path / "a.tif", pixels, gcps=points, crs="EPSG:4326")
    ) as raster:
        lon_lat = raster.read_georeference().to_lon_lat(np.array([[2.5, 4.0]]))
        np.testing.assert_allclose(lon_lat, [[10.025, 49.92]])
    points += [GroundControlPoint(y, 4, 10.05 - y % 4 / 99, 50 - y / 50) for y in range(8)]
    warped = Georeference(points, rasterio.CRS.from_epsg(4326))
    np.testing.assert_allclose(warped.to_lon_lat(np.array([4.0, 3])), [10.05 - 3 / 99, 49.94])
    with pytest.raises(UserError, match="the coordinates"):
        Georeference(points[4:], warped.crs).to_lon_lat(np.zeros((1, 2)))  # all on one line
    local = {**UTM, "crs": 'LOCAL_CS["site",UNIT["metre",1]]'}
    for incomplete in {"crs": UTM["crs"]}, {"transform": UTM["transform"]}, local:
        with open_raster(write_tiff(tmp_path / "a.tif", pixels, **incomplete)) as raster:
            assert raster.read_georeference() is None


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:4167", "EPSG:3857", "EPSG:32760"])
@pytest.mark.parametrize("step", [1e-4, -1e-4])
@pytest.mark.parametrize("columns", [(0, 64), range(0, 65, 8)])
def test_georeference_control_points_across_antimeridian_are_unwrapped(crs, step, columns):
    def to_lon_lat(pixels):
        return np.array([180, -17]) + (pixels - [30, 0]) * [step, -1e-4]

    grid = np.array([(x, y) for x in columns for y in (0, 64)])
    lon, lat = to_lon_lat(grid).T
    xs, ys = warp.transform("EPSG:4326", crs, (lon + 180) % 360 - 180, lat)
    points = [GroundControlPoint(r, c, x, y) for (c, r), x, y in zip(grid, xs, ys, strict=True)]
    query_pixels = np.array([[3.0, 5], [29, 40], [31, 40], [60, 9]])
    actual = Georeference(points, rasterio.CRS.from_string(crs)).to_lon_lat(query_pixels)
    np.testing.assert_allclose(actual % 360, to_lon_lat(query_pixels) % 360, rtol=0, atol=1e-6)


@pytest.mark.parametrize("columns", [(0, 360), (0, 180, 360), range(0, 361, 30)])
def test_georeference_control_points_spanning_globe_are_unchanged(columns):
    points = [GroundControlPoint(y, x, x - 180, 40 - y) for x in columns for y in (0, 80)]
    actual = Georeference(points, rasterio.CRS.from_epsg(4326)).to_lon_lat(np.array([100.0, 10]))
    np.testing.assert_allclose(actual, [-80, 30])


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32631", "IAU_2015:49900"])
def test_georeference_invalid_coordinates_raise(crs):
    georeference = Georeference(Affine.translation(5e9, 5e9), rasterio.CRS.from_string(crs))
    with pytest.raises(UserError, match="the coordinates"):
        georeference.to_lon_lat(np.zeros((1, 2)))


def test_json_and_csv_contain_boxes_corners_and_coordinates(tmp_path):
    polygons = boxes_to_polygons([[39_000.125, 20, 30, 10, 0.5]] * 5000)
    georeferenced = make_prediction(polygons, Georeference(UTM["transform"], UTM["crs"]))
    predictions = [
        georeferenced,
        make_prediction(polygons[:0], image="b.png"),
        make_prediction(polygons[:1]),
    ]
    write_json(tmp_path / "a.json", predictions)
    write_csv(tmp_path / "a.csv", predictions)

    images = json.loads((tmp_path / "a.json").read_text())["images"]
    assert [len(image["detections"]) for image in images] == [5000, 0, 1]
    assert images[1] == {"image": "b.png", "width": 100, "height": 80, "detections": []}
    last = images[0]["detections"][-1]
    assert last["box"] == [39_000.125, 20, 30, 10, 0.5] and round(last["length_m"]) == 15
    np.testing.assert_allclose(last["polygon"], polygons[0].ravel(), atol=5e-4)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert len(rows) == 5001 and rows[-1]["lon"] == "" and float(rows[0]["lon"]) == last["lon"]
    assert [float(rows[0][key]) for key in ("cx", "y4")] == [39_000.125, last["polygon"][7]]


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", "\t=a", "007", "1e5", "3-4", ".5"])
def test_csv_escapes_names_that_resemble_formulas_or_numbers(tmp_path, name):
    write_csv(tmp_path / "a.csv", [make_prediction(np.ones((1, 4, 2)), name=name, image=name)])
    row = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))[1]
    assert row[:2] == [f"'{name}"] * 2


def test_csv_and_geojson_preserve_special_characters(tmp_path):
    name = '船, "big"\nor small'
    predictions = [make_prediction(np.ones((1, 4, 2)), name=name, image="001\udce9.png")]
    write_csv(tmp_path / "a.csv", predictions)
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1][:2] == ["001\\udce9.png", name]
    write_geojson(tmp_path / "a.geojson", predictions)
    assert read_layer(tmp_path / "a.geojson")[1]["class"][0] == name


def test_stage_directory_interrupted_keeps_previous_file(tmp_path):
    (tmp_path / "a.csv").write_text("previous")
    with pytest.raises(KeyboardInterrupt), stage_directory(tmp_path) as staging_directory:
        (staging_directory / "a.csv").write_text("partial")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]
