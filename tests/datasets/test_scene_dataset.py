"""SceneDataset: tiling, label assignment and compatibility with mmdet transforms."""

import numpy as np
import pytest
import shapely

from s2anet.datasets.synthetic import draw_scene
from s2anet.errors import UserError
from s2anet.structures.boxes import boxes_to_polygons
from tests.datasets.builders import build_dataset
from tests.support.scenes import compute_pixel_iou, write_scene

TILING = dict(size=100, overlap=20)


def list_boxes(dataset):
    return [item["gt_bboxes"].tensor.tolist() for item in dataset]


@pytest.mark.parametrize(
    "transform",
    [
        *(
            dict(type="RandomFlip", prob=1.0, direction=d)
            for d in ("horizontal", "vertical", "diagonal")
        ),
        dict(type="Resize", scale=(500, 500), keep_ratio=True),
        dict(type="Resize", scale=(360, 320), keep_ratio=False),
        dict(type="s2anet.RandomRotate", prob=1),
        dict(type="s2anet.RandomRotate", prob=1, angles=[90]),
        dict(type="Rotate", min_mag=25.0, max_mag=25.0),
        dict(type="RandomCrop", crop_size=(150, 200)),
    ],
    ids=lambda transform: "-".join(map(str, transform.values())),
)
def test_boxes_after_transform_cover_their_objects(tmp_path, transform):
    objects = [((90, 60, 70, 20, 0.5), "ship"), ((150, 105, 16, 60, 0.9), "plane")]
    write_scene(tmp_path, "a", (240, 160), objects)
    np.random.seed(0)
    item = build_dataset(tmp_path, transform)[0]
    # A stretched rectangle is a parallelogram, which no box covers exactly.
    min_iou = 0.92 if transform.get("keep_ratio") is False else 0.97
    assert compute_pixel_iou(item["img"], item["gt_bboxes"].tensor) > min_iou


@pytest.mark.parametrize("options", [{}, {"fit": "equal_area"}], ids=str)
@pytest.mark.parametrize("degrees", [17, 45, 73, 110])
def test_truncated_object_keeps_direction_and_is_covered(tmp_path, degrees, options):
    box = (91, 50, 40, 10, np.radians(degrees))
    write_scene(tmp_path, "a", (180, 100), [(box, "ship")])
    (target,) = build_dataset(tmp_path, tiling=TILING, **options).get_data_info(0)["boxes"]
    original, fitted = shapely.polygons(boxes_to_polygons(np.array([box, target])))
    visible = original & shapely.box(0, 0, 100, 100)
    assert visible.area < original.area
    assert np.degrees(target[4]) == pytest.approx(degrees, abs=0.5)
    assert fitted.buffer(0.1).covers(visible)
    assert original.buffer(0.1).covers(fitted)


def test_mmdet_mosaic_and_mixup_need_no_wrapper_and_copy_paste_raises(tmp_path):
    write_scene(tmp_path, "a", (96, 96), [((48, 48, 30, 10, 0.5), "ship")])
    np.random.seed(0)
    mosaic = dict(type="Mosaic", img_scale=(96, 96), center_ratio_range=(1, 1), pad_val=0)
    item = build_dataset(tmp_path, mosaic)[0]
    assert len(item["gt_bboxes"]) == 4
    assert compute_pixel_iou(item["img"], item["gt_bboxes"].tensor) > 0.97
    mixup = dict(type="MixUp", img_scale=(96, 96), ratio_range=(1, 1))
    assert len(build_dataset(tmp_path, mixup)[0]["gt_bboxes"]) == 2
    with pytest.raises(UserError, match="CopyPaste needs masks"):
        build_dataset(tmp_path, dict(type="CopyPaste"))


def test_random_rotate_drops_boxes_with_their_labels(tmp_path):
    objects = [((20, 30, 20, 8, 0), "plane"), ((100, 30, 20, 8, 0), "ship")]
    write_scene(tmp_path, "a", (200, 60), objects)
    item = build_dataset(tmp_path, dict(type="s2anet.RandomRotate", prob=1, angles=[90]))[0]
    assert item["gt_bboxes_labels"].tolist() == [1] and len(item["gt_ignore_flags"]) == 1
    assert item["gt_bboxes"].centers.tolist() == [[100, 30]]


def test_multiscale_tiling_scales_labels(tmp_path):
    write_scene(tmp_path, "a", (300, 220), [((205, 150, 30, 16, 0.7), "ship")])
    dataset = build_dataset(
        tmp_path, tiling=dict(size=100, overlap=50, scales=[0.3, 1, 1.5], min_visible=0.999)
    )
    assert {round(boxes[0][2]) for boxes in list_boxes(dataset)} == {9, 30, 45}
    assert all(compute_pixel_iou(item["img"], item["gt_bboxes"].tensor) > 0.85 for item in dataset)


def test_truncated_object_is_clipped_or_kept_according_to_cut_objects(tmp_path):
    write_scene(tmp_path, "a", (180, 100), [((88, 50, 40, 10, 0), "ship")])  # 80%, then 70% visible
    assert list_boxes(build_dataset(tmp_path, tiling=TILING)) == [[[84, 50, 32, 10, 0]]]
    unclipped = build_dataset(tmp_path, tiling=TILING | dict(cut_objects="whole", min_visible=0.5))
    assert list_boxes(unclipped) == [[[88, 50, 40, 10, 0]], [[8, 50, 40, 10, 0]]]


def test_summary_counts_dropped_objects_and_tiles(tmp_path):
    objects = [
        ((30, 50, 20, 10, 0), "ship"),
        ((60, 50, 20, 10, 0), "ship", 1),
        ((130, 80, 250, 10, 0), "harbor"),
    ]
    write_scene(tmp_path, "a", (260, 100), objects)
    with (tmp_path / "labelTxt/a.txt").open("a") as file:
        file.write("1 1 5 1 9 1 7 1 ship 0\n10 10 30 20 30 10 10 20 ship 0\n")
    write_scene(tmp_path, "unlabeled", labels=None)
    (tmp_path / "labelTxt/orphan.txt").write_text("1 1 5 1 5 3 1 3 ship 0\n" * 2)
    assert build_dataset(tmp_path, tiling=TILING).summary == (
        "train: 1 scene, 1 tile; 7 objects read, 2 kept, 5 dropped (label without image: 2, "
        "difficult: 1, no area: 1, no tile shows enough: 1); 1 image without label; "
        "1 self-intersecting polygon repaired; 2 empty tiles left out"
    )
    unfiltered = build_dataset(
        tmp_path, tiling=TILING, train_on_difficult=True, keep_empty_tiles=True
    )
    assert list(map(len, list_boxes(unfiltered))) == [3, 0, 0]


def test_untiled_image_keeps_overhanging_objects_and_counts_outside_ones(tmp_path):
    objects = [((90, 20, 40, 10, 0), "ship"), ((500, 500, 40, 10, 0), "ship")]
    write_scene(tmp_path, "a", (90, 50), objects)
    dataset = build_dataset(tmp_path, tiling=TILING)
    assert list_boxes(dataset) == [[[90, 20, 40, 10, 0]]] and "shows enough: 1" in dataset.summary


def test_small_and_empty_images_are_not_padded_or_dropped(tmp_path):
    write_scene(tmp_path, "a", (90, 50), [((30, 20, 20, 10, 0), "ship")])
    write_scene(tmp_path, "b", (70, 60))
    items = list(build_dataset(tmp_path, dict(type="PackDetInputs"), tiling=TILING))
    assert [item["inputs"].shape[1:] for item in items] == [(50, 90), (60, 70)]
    assert [len(item["data_samples"].gt_instances) for item in items] == [1, 0]


def test_pretiled_dataset_is_not_tiled_again(tmp_path, tile_cache):
    for side in (64, 128, 256):
        write_scene(
            tmp_path, f"P__{side}__0___0", (side, side), [((32, 32, 40, 16, 0), "ship")], "annfiles"
        )
    dataset = build_dataset(tmp_path, tiling=TILING)
    assert [item["img_shape"] for item in dataset] == [(128, 128)] * 3
    assert all(compute_pixel_iou(item["img"], item["gt_bboxes"].tensor) > 0.97 for item in dataset)
    assert not list(tile_cache.iterdir())


def test_unknown_class_raises(tmp_path):
    write_scene(tmp_path, "a", objects=[((30, 20, 20, 10, 0), "boat")])
    with pytest.raises(UserError, match=r"a\.txt has the class 'boat'.*: plane, ship"):
        build_dataset(tmp_path, classes=["plane", "ship"])


@pytest.mark.parametrize(
    "tiling", [dict(size=64), dict(scales=[0]), dict(scales=1), dict(gap=10), dict(pad_value=0)]
)
def test_invalid_tiling_raises(tmp_path, tiling):
    with pytest.raises(UserError, match=rf"tiling.*{next(iter(tiling))}"):
        build_dataset(tmp_path, tiling=tiling)


def test_draw_scene_is_reproducible_and_objects_do_not_overlap():
    (image, objects), (repeated, _) = (draw_scene(np.random.default_rng(3), 416) for _ in range(2))
    np.testing.assert_array_equal(image, repeated)
    assert len(objects) > 10 and 0 <= objects.polygons.min() <= objects.polygons.max() <= 416
    shapes = shapely.polygons(objects.polygons)
    for index in range(1, len(shapes)):
        assert not shapely.area(shapely.intersection(shapes[index], shapes[:index])).any()
