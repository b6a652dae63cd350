"""Tests of training on GeoTIFFs and map layers, and of predicting to a map layer."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely

import s2anet
from s2anet.cli import main
from s2anet.datasets import SceneDataset
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.errors import UserError
from tests.compatibility.shapes import write_split
from tests.support.paths import RELEASE_FIXTURES, TINY_CONFIG

pytestmark = pytest.mark.usefixtures("no_curve_plots")

rasterio, pyogrio, pyproj = map(pytest.importorskip, ("rasterio", "pyogrio", "pyproj"))

MODEL = str(RELEASE_FIXTURES / "0.1.0/model.pth")
UTM, SIZE = "EPSG:32633", (384, 192)
DRIVERS = {".geojson": "GeoJSON", ".gpkg": "GPKG", ".shp": "ESRI Shapefile"}


def to_map_coordinates(pixels, crs=UTM, scene_index=0):
    """Convert `pixels` to `crs`, at 0.5 m per pixel and with scenes 1 km apart."""
    x, y = 412_000 + 1000 * scene_index + pixels[..., 0] / 2, 5_310_000 - pixels[..., 1] / 2
    return np.stack(pyproj.Transformer.from_crs(UTM, crs, always_xy=True).transform(x, y), axis=-1)


def write_layer(path, polygons, crs=UTM, layer=None, **attributes):
    columns = [np.array(values, object) for values in attributes.values()]
    shapes = shapely.to_wkb(shapely.polygons(polygons))
    options = {"crs": crs, "geometry_type": "Polygon", "driver": DRIVERS[path.suffix]}
    pyogrio.raw.write(path, shapes, columns, list(attributes), layer=layer, **options)
    return path


def write_area(path, *bounds, **options):
    corners = shapely.get_coordinates(shapely.box(*bounds))
    return write_layer(path, to_map_coordinates(corners, "EPSG:4326")[None], "EPSG:4326", **options)


@pytest.fixture
def write_geotiff(tmp_path, monkeypatch):
    """A function that writes a GeoTIFF and returns its objects."""
    monkeypatch.chdir(tmp_path)

    def write(path, scene_index=0):
        write_split(plain := tmp_path / f"plain{scene_index}", [SIZE], seed=scene_index)
        pixels = cv2.imread(str(next(plain.glob("images/*")))).transpose(2, 0, 1)
        transform = rasterio.Affine(0.5, 0, 412_000 + 1000 * scene_index, 0, -0.5, 5_310_000)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(path, "w", "GTiff", *SIZE, 3, UTM, transform, "uint8") as file:
            file.write(pixels)
        return read_labels(next(plain.glob("labelTxt/*")))

    return write


def assert_objects_equal(actual, expected):
    assert actual.names.tolist() == expected.names.tolist()
    shapes = shapely.polygons(actual.polygons), shapely.polygons(expected.polygons)
    assert shapely.hausdorff_distance(*shapes).max() < 0.01


@pytest.mark.parametrize("suffix", DRIVERS)
@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3857", "EPSG:31468"])
def test_shared_layer_in_any_crs_labels_all_images(write_geotiff, suffix, crs):
    objects = [
        write_geotiff(f"data/{split}/{split}.tif", k) for k, split in enumerate(("train", "val"))
    ]
    polygons = np.concatenate(
        [to_map_coordinates(labels.polygons, crs, k) for k, labels in enumerate(objects)]
    )
    names = np.concatenate([labels.names for labels in objects])
    write_layer(Path(f"data/all{suffix}"), polygons, crs, Kind=names, note=names)
    with pytest.raises(UserError, match=r"--class-field; the attributes of all are Kind, note"):
        DatasetIndex("data").get_scenes("train")
    dataset = DatasetIndex("data", class_field="kind")
    for role, expected in zip(("train", "val"), objects, strict=True):
        assert_objects_equal(dataset.get_scenes(role)[0].objects, expected)
    assert not any("Warning" in note for note in dataset.notes)


def test_per_image_layer_reads_multipolygons_and_drops_points(write_geotiff):
    objects = write_geotiff("data/images/a.tif")
    rings = shapely.polygons(to_map_coordinates(objects.polygons, "EPSG:4326"))
    shapes = [shapely.MultiPolygon([ring]) for ring in rings] + [rings[0].centroid]
    features = [
        {"type": "Feature", "properties": {"class": name}, "geometry": shape.__geo_interface__}
        for shape, name in zip(shapes, [*objects.names, "buoy"], strict=True)
    ]
    Path("data/labels").mkdir()
    Path("data/labels/a.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    (scene,) = DatasetIndex("data").get_split_scenes(["."])
    assert_objects_equal(scene.objects, objects)
    assert scene.dropped == {"no area": 1}


def test_layer_with_wrong_crs_or_format_is_rejected(write_geotiff):
    objects = write_geotiff("data/a.tif")
    write_layer(
        Path("data/a.gpkg"), to_map_coordinates(objects.polygons), "EPSG:32634", label=objects.names
    )
    with pytest.raises(UserError, match="32 features of a over no image; is its CRS right"):
        DatasetIndex("data").get_split_scenes(["."])
    Path("data/a.gpkg").write_text("<OGRVRTDataSource/>")
    with pytest.raises(UserError, match=r"is not a \.gpkg file"):
        DatasetIndex("data").get_split_scenes(["."])


def test_holdout_single_scene_splits_into_disjoint_areas(write_geotiff):
    objects = write_geotiff("data/a.tif")
    write_layer(Path("data/labels.gpkg"), to_map_coordinates(objects.polygons), label=objects.names)
    dataset = DatasetIndex("data", {"holdout": 0.25})
    (train,), (val,) = dataset.get_scenes("train"), dataset.get_scenes("val")
    assert (len(train.objects), len(val.objects)) == (24, 8)
    assert (train.area & val.area).area == 0 and (train.area | val.area).area == np.prod(SIZE)
    load = [{"type": "s2anet.LoadImage"}]
    tiles = SceneDataset("train", dataset, tiling={"size": 512}, pipeline=load)
    ys, xs = np.nonzero(tiles[0]["img"].any(axis=2))
    assert not shapely.contains_xy(val.area.buffer(-1), xs + 0.5, ys + 0.5).any()
    assert len(xs) == pytest.approx(train.area.area, rel=0.01)


def test_aoi_limits_training_evaluation_and_prediction(write_geotiff):
    objects = write_geotiff("data/a.tif")
    left = objects[objects.polygons.mean(axis=1)[:, 0] < 192]
    write_layer(
        Path("data/work.gpkg"), to_map_coordinates(left.polygons), layer="objects", label=left.names
    )
    write_area(Path("data/work.gpkg"), -50, -50, 192, 300, layer="done")
    aoi = "data/work.gpkg:done"

    run = s2anet.train(TINY_CONFIG, data="data", aoi=aoi, epochs=1)
    assert (
        s2anet.evaluate(run.checkpoint)["classes"]["ship"]["objects"]
        == (left.names == "ship").sum()
    )
    metrics = s2anet.evaluate(MODEL, data="data", aoi=aoi)
    assert metrics["mAP"] > 0.8  # the unlabeled objects on the right are not false positives

    predict = ["predict", MODEL, "data/a.tif", f"--aoi={aoi}", "--out=pred/", "--out=pred.gpkg"]
    assert main(predict) == 0
    assert (
        main(["eval", "--labels=data", f"--aoi={aoi}", "--detections=pred", "--json=m.json"]) == 0
    )
    assert json.loads(Path("m.json").read_text())["mAP"] == pytest.approx(metrics["mAP"], abs=0.1)
    detections, unrestricted = (
        s2anet.Detector(MODEL).predict("data/a.tif", aoi=x) for x in (aoi, None)
    )
    assert detections.boxes.tolist() == unrestricted[unrestricted.boxes[:, 0] < 192].boxes.tolist()

    Path("again").mkdir()
    for file in "data/a.tif", "pred.gpkg":
        Path("again", Path(file).name).write_bytes(Path(file).read_bytes())
    (scene,) = DatasetIndex("again").get_split_scenes(["."])
    assert scene.objects.names.tolist() == detections.names.tolist()
    shapes = shapely.polygons(scene.objects.polygons), shapely.polygons(detections.corners)
    assert shapely.hausdorff_distance(*shapes).max() < 0.01


def test_aoi_without_georeference_is_rejected(write_geotiff):
    write_geotiff("data/a.tif")
    area = write_area(Path("area.geojson"), 0, 0, 50, 50)
    with pytest.raises(UserError, match="--aoi needs images with a georeference"):
        s2anet.Detector(MODEL).predict("plain0/images/plain00.png", aoi=area)
