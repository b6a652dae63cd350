"""Minimal, independent writers of each label format, as oracles for the readers."""

import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from tests.support.scenes import get_corners

SIZE = (96, 64)
OBJECTS = [((40, 30, 30, 10, 0.4), "ship"), ((92, 3, 20, 12, 2.5), "ship")]
DIOR_TAGS = [
    f"{a}_{c}" for c in ("left_top", "right_top", "right_bottom", "left_bottom") for a in "xy"
]
SSDD_TAGS = [f"{axis}{corner}" for corner in "1234" for axis in "xy"]


def to_coordinates(box, scale=1):
    return (get_corners(box) / scale).ravel().tolist()


def format_tags(names, values):
    return "".join(f"<{n}>{value}</{n}>" for n, value in zip(names, values, strict=True))


def format_dota(objects, size=SIZE):
    return "".join(f"{' '.join(map(str, to_coordinates(box)))} {name} 0\n" for box, name in objects)


def format_yolo(objects, size=SIZE):
    classes = sorted({name for _, name in objects})
    rows = ([classes.index(name), *to_coordinates(box, np.array(size))] for box, name in objects)
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def make_voc_formatter(tag, fields, get_values):
    def format_objects(objects, size=SIZE):
        boxes = [f"<{tag}>{format_tags(fields, get_values(box))}</{tag}>" for box, _ in objects]
        body = "".join(
            f"<object><name>{escape(name)}</name>{box}</object>\n"
            for box, (_, name) in zip(boxes, objects, strict=True)
        )
        size_tags = format_tags(("width", "height"), size)
        return f"<annotation><size>{size_tags}</size>\n{body}</annotation>"

    return format_objects


def format_hrsc(objects, size=SIZE):
    fields = [f"mbox_{field}" for field in ("cx", "cy", "w", "h", "ang")]
    body = "".join(f"<HRSC_Object>{format_tags(fields, box)}</HRSC_Object>\n" for box, _ in objects)
    return f"<HRSC_Image><HRSC_Objects>\n{body}</HRSC_Objects></HRSC_Image>"


def format_labelme(objects, size=SIZE):
    shapes = [
        {"label": name, "shape_type": "rotation", "points": get_corners(box).tolist()}
        for box, name in objects
    ]
    content = {"shapes": shapes, "imageWidth": size[0], "imageHeight": size[1]}
    return json.dumps(content, indent=1, ensure_ascii=False)


def format_coco(objects, size=SIZE, images=("a.png",)):
    classes = sorted({name for _, name in objects})
    content = {
        "images": [{"id": k, "file_name": name} for k, name in enumerate(images)],
        "categories": [{"id": 7 * k, "name": name} for k, name in enumerate(classes)],
        "annotations": [
            {
                "image_id": k,
                "category_id": 7 * classes.index(name),
                "segmentation": [to_coordinates(box)],
            }
            for k in range(len(images))
            for box, name in objects
        ],
    }
    return json.dumps(content, indent=1, ensure_ascii=False)


FORMATS = {
    "dota": (".txt", format_dota),
    "yolo": (".txt", format_yolo),
    "rolabelimg": (".xml", make_voc_formatter("robndbox", ("cx", "cy", "w", "h", "angle"), tuple)),
    "dior": (".xml", make_voc_formatter("robndbox", DIOR_TAGS, to_coordinates)),
    "ssdd": (".xml", make_voc_formatter("rotated_bndbox", SSDD_TAGS, to_coordinates)),
    "hrsc": (".xml", format_hrsc),
    "labelme": (".json", format_labelme),
    "coco": (".json", format_coco),
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_random_image(path, size=SIZE, **options):
    """Write a noise image that is seeded by `path`, so that no two images are duplicates."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(path).encode()))
    pixels = rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_labeled_image(directory, label_format, objects=OBJECTS, size=SIZE):
    """Write a.png and its label file into `directory`, and return the label file's path."""
    suffix, format_objects = FORMATS[label_format]
    write_random_image(directory / "a.png", size)
    if label_format == "yolo":
        write_file(directory / "classes.txt", "\n".join(sorted({name for _, name in objects})))
    return write_file(directory / f"a{suffix}", format_objects(objects, size))


def read_single_scene(directory):
    (scene,) = DatasetIndex(directory).get_split_scenes(["."])
    return scene


def make_random_objects(rng, names):
    low, high = (-20, -20, 1, 1, -3), (110, 80, 60, 30, 3)
    return [
        (tuple(rng.uniform(low, high).tolist()), str(rng.choice(names)))
        for _ in range(rng.integers(1, 8))
    ]


def assert_objects_match(objects, expected):
    assert objects.names.tolist() == [name for _, name in expected]
    for polygon, (box, _) in zip(objects.polygons, expected, strict=True):
        assert (
            min(abs(np.roll(polygon, k, axis=0) - get_corners(box)).max() for k in range(4)) < 1e-5
        )
