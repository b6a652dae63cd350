"""Properties that all label readers share, and their handling of invalid input."""

import json
import math

import numpy as np
import pytest
import shapely
from PIL import Image, ImageOps

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.errors import UserError
from s2anet.utils import limits
from tests.support import label_files
from tests.support.label_files import (
    FORMATS,
    OBJECTS,
    assert_objects_match,
    read_single_scene,
    write_file,
    write_labeled_image,
    write_random_image,
)
from tests.support.scenes import get_corners

NAMES = ["ship", "Small Car", "船", "kö&<b>", "Boeing 737", "no", "7", "a\u200cb"]
FILE_VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf and blank lines": lambda text: text.replace("\n", "  \r\n\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "repeated spaces": lambda text: text.replace(" ", "   "),
}
TEXT_VARIANTS = {
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "semicolons": lambda text: text.replace(" ", ";").replace("\n", ";;\n"),
    "quotes": lambda text: "\n".join(f'"{line}"'.replace(" ", '","') for line in text.splitlines()),
    "comment": lambda text: f"# checked\n{text}",
    "headers": lambda text: f"'gsd':0.1\nacquired: 2020-01-02 12:30:11\n{text}",
    "exponents": lambda text: " ".join(
        f"{float(word):.12E}" if "." in word and "\n" not in word else word
        for word in text.split(" ")
    ),
}


@pytest.mark.parametrize("label_format", FORMATS)
def test_reader_random_boxes_and_names_round_trip(tmp_path, label_format):
    for seed in range(15):
        objects = label_files.make_random_objects(
            np.random.default_rng(seed), ["ship"] if label_format == "hrsc" else NAMES
        )
        write_labeled_image(tmp_path / str(seed), label_format, objects)
        assert_objects_match(read_single_scene(tmp_path / str(seed)).objects, objects)
        assert list(DatasetIndex(tmp_path / str(seed)).get_split(".").formats) == [label_format]


@pytest.mark.parametrize("label_format", FORMATS)
def test_reader_file_variants_give_same_objects(tmp_path, label_format):
    path = write_labeled_image(tmp_path, label_format)
    clean = path.read_text()
    for change in (
        FILE_VARIANTS | TEXT_VARIANTS if path.suffix == ".txt" else FILE_VARIANTS
    ).values():
        write_file(path, change(clean))
        assert_objects_match(read_single_scene(tmp_path).objects, OBJECTS)


@pytest.mark.parametrize("label_format", FORMATS)
def test_reader_corrupt_file_gives_error_or_finite_boxes(tmp_path, label_format):
    path, rng = write_labeled_image(tmp_path, label_format), np.random.default_rng(0)
    clean = path.read_bytes()
    fragments = [
        b"",
        b"null",
        b"[]",
        b"{}",
        b"-",
        b"1e999",
        b"NaN",
        b"\xff",
        b"\0",
        b",",
        b'"',
        b"<a/>",
    ]
    rejected_count = 0
    for _ in range(100):
        start = rng.integers(len(clean))
        write_file(
            path,
            clean[:start]
            + fragments[rng.integers(len(fragments))]
            + clean[start + rng.integers(20) :],
        )
        try:
            objects = read_single_scene(tmp_path).objects
        except UserError as error:
            rejected_count += 1
            assert path.name in str(error)
        else:
            assert objects is None or np.isfinite(objects.polygons).all()
    assert rejected_count > 20


@pytest.mark.parametrize("label_format", ["labelme", "coco"])
def test_json_reader_wrong_value_types_raise_user_error(tmp_path, label_format):
    path = write_labeled_image(tmp_path, label_format)
    content = json.loads(path.read_text())

    def iter_slots(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], list | dict):
                yield from iter_slots(value[key])

    rejected_count = 0
    for container, key in list(iter_slots(content)):
        original = container[key]
        for container[key] in (None, "x", [[]], {"a": 1}, 10**400):
            write_file(path, json.dumps(content))
            try:
                read_single_scene(tmp_path)
            except UserError:
                rejected_count += 1
        container[key] = original
    assert rejected_count > 100


def write_encoded_xml(directory, name, declared, encoding):
    """Write one object of the class `name` in `encoding`, and return the expected objects."""
    objects = [(OBJECTS[0][0], name)]
    path = write_labeled_image(directory, "rolabelimg", objects)
    header = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
    write_file(path, ("\n" + header + path.read_text()).encode(encoding))
    return objects


@pytest.mark.parametrize(
    ("name", "declared", "encoding"),
    [
        ("货船", "GBK", "gbk"),
        ("货船", "utf-8", "utf-16"),
        ("貨物船", "Shift_JIS", "shift_jis"),
        ("véhicule", "ISO-8859-1", "latin-1"),
    ],
)
def test_xml_reader_declared_or_unicode_encoding_is_decoded(tmp_path, name, declared, encoding):
    expected = write_encoded_xml(tmp_path, name, declared, encoding)
    assert_objects_match(read_single_scene(tmp_path).objects, expected)


@pytest.mark.parametrize(
    ("name", "declared", "encoding"),
    [
        ("货船", None, "gbk"),
        ("货船", "utf-8", "gbk"),
        ("货船", "ANSI", "gbk"),
        # These bytes are also valid GB18030, in which they spell other names.
        ("貨物船", None, "shift_jis"),
        ("véhicule", None, "cp1252"),
    ],
)
def test_xml_reader_undeclared_encoding_requires_option(tmp_path, name, declared, encoding):
    expected = write_encoded_xml(tmp_path, name, declared, encoding)
    with pytest.raises(UserError, match=r"a\.xml, line \d: not .* text; .*--encoding"):
        read_single_scene(tmp_path)
    (scene,) = DatasetIndex(tmp_path, encoding=encoding).get_split_scenes(["."])
    assert_objects_match(scene.objects, expected)


@pytest.mark.parametrize(
    ("label_format", "old", "new", "message"),
    [
        ("dota", ".", ",", r"a\.txt, line 1: .*decimal commas"),
        ("yolo", ".", ",", r"a\.txt, line 1: .*decimal commas"),
        ("yolo", "\n0 ", "\n3 ", r"line 2: .*classes\.txt has no name for the class 3"),
        ("rolabelimg", "2.5<", "2,5<", r"a\.xml, line 3: .*decimal commas"),
        ("rolabelimg", "2.5<", "143<", r"a\.xml, line 3: .*degrees"),
        ("hrsc", "2.5<", "-37<", r"a\.xml, line 3: .*degrees"),
        ("rolabelimg", "<w>20</w>", "", r"line 3: <robndbox> has no <w>"),
        ("dior", "</annotation>", "", r"line 4: not valid XML"),
        ("labelme", "rotation", "cuboid", r"a\.json, shape 1: .*'cuboid'"),
        ("coco", '"category_id": 0', '"category_id": 5', r"annotation 1: category_id"),
    ],
)
def test_reader_ambiguous_or_invalid_value_reports_location(
    tmp_path, label_format, old, new, message
):
    path = write_labeled_image(tmp_path, label_format)
    write_file(path, path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        read_single_scene(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 .5 .5 .2 .1", "horizontal box"),
        ("0 .5 .5 .2 .1 30", "angle"),
        ("0 10 10 50 10 50 30 10 30", "nine numbers in pixels"),
        (".1 .1 .5 .1 .5 .3 .1 .3 ship 0", "normalized"),
        ("0 0,4 0,3 0,2 0,1", "decimal commas"),
        ("ship: 10 10 50 10 50 30 10 30", "no class name"),
        ("gsd:0.1 10 10 50 10 50 30 10 30 ship 0", "11 fields"),
    ],
)
def test_text_reader_nonstandard_line_is_rejected(tmp_path, line, cause):
    write_file(write_labeled_image(tmp_path, "dota"), line)
    with pytest.raises(UserError, match=rf"a\.txt.*{cause}"):
        read_single_scene(tmp_path)


@pytest.mark.parametrize(
    ("names", "expected"), [(None, "1"), ("[ship, no]", "no"), ("\n  1: 船\n  5: b", "船")]
)
def test_yolo_class_index_resolves_through_data_yaml(tmp_path, names, expected):
    write_random_image(tmp_path / "valid/images/a.jpg")
    write_file(tmp_path / "valid/labels/a.txt", "1 0 0 1.04 0 1.04 .5 0 .5")
    if names:
        write_file(tmp_path / "data.yaml", f"path: /elsewhere\nnames: {names}\n")
    objects = read_single_scene(tmp_path / "valid").objects
    assert objects.names.tolist() == [expected]
    assert objects.polygons[0, 2].tolist() == [1.04 * 96, 32]


def test_labelme_other_shapes_become_min_area_rectangles(tmp_path):
    box = (40, 30, 30, 10, 0.4)
    hexagon = shapely.get_coordinates(shapely.segmentize(shapely.Polygon(get_corners(box)), 16))[
        :-1
    ]
    shapes = [
        {"label": "a", "shape_type": "polygon", "points": hexagon.tolist()},
        {"label": "a", "shape_type": "rectangle", "points": [[30, 20], [10, 5]]},
        {"label": "a", "shape_type": "circle", "points": [[20, 20], [23, 24]], "difficult": True},
        {"label": "b", "shape_type": "line", "points": [[1, 1], [9, 9]]},
    ]
    write_file(write_labeled_image(tmp_path, "labelme"), json.dumps({"shapes": shapes}))
    scene = read_single_scene(tmp_path)
    expected = (
        shapely.Polygon(get_corners(box)),
        shapely.box(10, 5, 30, 20),
        shapely.box(15, 15, 25, 25),
    )
    difference = shapely.symmetric_difference(shapely.polygons(scene.objects.polygons), expected)
    assert shapely.area(difference).max() < 1e-6
    assert scene.objects.difficulty.tolist() == [0, 0, 1] and scene.dropped == {"no area": 1}


def test_voc_rotation_attribute_rotates_bndbox(tmp_path):
    box = label_files.format_tags(("xmin", "ymin", "xmax", "ymax"), (10, 10, 50, 30))
    rotation = (
        f"<attribute>{label_files.format_tags(('name', 'value'), ('rotation', 30))}</attribute>"
    )
    item = label_files.format_tags(("name", "bndbox", "attributes"), ("ship", box, rotation))
    write_file(
        write_labeled_image(tmp_path, "dior"), f"<annotation><object>{item}</object></annotation>"
    )
    assert_objects_match(
        read_single_scene(tmp_path).objects, [((30, 20, 40, 20, math.pi / 6), "ship")]
    )


def test_coco_annotation_without_polygon_uses_bbox(tmp_path):
    path = write_labeled_image(tmp_path, "coco")
    content = json.loads(path.read_text())
    crowd, rotated = content["annotations"]
    crowd |= {"segmentation": {"counts": "x"}, "iscrowd": 1, "bbox": [10, 10, 40, 20]}
    rotated |= {"segmentation": [], "bbox": [10, 10, 40, 20], "attributes": {"rotation": 30}}
    write_file(path, json.dumps(content))
    objects = read_single_scene(tmp_path).objects
    assert_objects_match(objects, [((30, 20, 40, 20, angle), "ship") for angle in (0, math.pi / 6)])
    assert objects.difficulty.tolist() == [1, 0]
    rotated["bbox"].append(0.5)
    write_file(path, json.dumps(content))
    with pytest.raises(UserError, match=r"annotation 2: .*degrees or radians"):
        read_single_scene(tmp_path)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_exif_rotated_image_are_rotated(tmp_path, orientation):
    stored, exif = Image.new("L", (96, 64)), Image.Exif()
    stored.paste(255, (10, 20, 40, 28))
    exif[0x0112] = orientation
    path = write_labeled_image(tmp_path, "labelme", [((25, 24, 30, 8, 0), "ship")])
    stored.save(tmp_path / "a.png", exif=exif)
    left, top, right, bottom = bounds = ImageOps.exif_transpose(
        Image.open(tmp_path / "a.png")
    ).getbbox()
    assert shapely.Polygon(read_single_scene(tmp_path).objects.polygons[0]).bounds == bounds
    displayed = [(((left + right) / 2, (top + bottom) / 2, 8, 30, 0), "ship")]
    write_file(path, label_files.format_labelme(displayed, (64, 96)))
    assert_objects_match(read_single_scene(tmp_path).objects, displayed)


def test_declared_size_mismatch_gives_warning(tmp_path):
    write_labeled_image(tmp_path, "ssdd")
    write_random_image(tmp_path / "a.png", (48, 32))
    (issue,) = DatasetIndex(tmp_path).get_split(".").issues
    assert "declares an image of 96 x 64" in str(issue) and not issue.fatal


@pytest.mark.parametrize("name", ["../secret/b.png", "{}/secret/b.png", "..\\secret\\b.png"])
def test_coco_file_name_outside_dataset_is_not_followed(tmp_path, name):
    write_random_image(tmp_path / "secret/b.png")
    path = write_labeled_image(tmp_path / "data", "coco")
    write_file(path, label_files.format_coco(OBJECTS, images=["a.png", name.format(tmp_path)]))
    split = DatasetIndex(tmp_path / "data").get_split(".")
    assert [scene.image for scene in split.files] == [tmp_path / "data/a.png"]
    assert [(p.kind, p.dropped_object_count) for p in split.issues] == [("label without image", 2)]


ENTITIES = "".join(f'<!ENTITY e{k + 1} "{f"&e{k};" * 10}">' for k in range(10))
ALIASES = "".join(f"a{k + 1}: &a{k + 1} {{<<: [*a{k}, *a{k}]}}\n" for k in range(60))


@pytest.mark.parametrize(
    ("label_format", "file", "content", "cause"),
    [
        ("dior", "a.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><a>&e10;</a>', "entities"),
        ("dior", "a.xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "a.png">]><a>&e;</a>', "entities"),
        ("dior", "a.xml", "<a>" * 100_000, "nested"),
        ("coco", "a.json", "[" * 100_000, "nested"),
        ("coco", "a.json", "9" * 100_000, "too many digits"),
        ("yolo", "data.yaml", "names: " + "[" * 1_000, "nested"),
        ("yolo", "data.yaml", f"a0: &a0 {{x: 1}}\n{ALIASES}names: [*a60]", "no class name"),
        ("dota", "a.txt", "1 1 9 1 9 5 1 5 ship\n" * 101, "more than 100 objects"),
        ("dota", "a.txt", " " * (2 << 20), "exceeds the limit"),
        ("dota", "a.txt", "1 1 9 1 9 5 1 5e300 ship", "not a number between"),
        ("dota", "a.txt", "1 1 9 1 9 5 1 5 " + "x" * 999, "longer than"),
    ],
    ids=lambda value: value[:12],
)
def test_reader_file_over_limit_is_rejected(
    tmp_path, monkeypatch, label_format, file, content, cause
):
    monkeypatch.setattr(limits, "OBJECTS", 100)
    monkeypatch.setattr(limits, "LABEL_BYTES", 1 << 20)
    write_labeled_image(tmp_path, label_format)
    write_file(tmp_path / file, content)
    with pytest.raises(UserError, match=cause):
        read_single_scene(tmp_path)


@pytest.mark.parametrize("label_format", ["dota", "yolo"])
@pytest.mark.parametrize(
    "cell", ["#N/A", "#REF!", "#DIV/0!", "#NV", "#¡VALOR!", "Err:502", "#####"]
)
@pytest.mark.parametrize("separator", " ,\t")
def test_text_reader_spreadsheet_error_in_any_column_is_reported(
    tmp_path, label_format, cell, separator
):
    file = write_labeled_image(tmp_path, label_format, [((30, 20, 20, 10, 0), "ship")])
    valid_line = file.read_text().splitlines()[-1]
    fields = valid_line.split()
    rows = [[*fields[:k], cell, *fields[k + 1 :]] for k in range(len(fields))]
    for row in (*rows, [cell] * len(fields)):
        write_file(file, f"{separator.join(row)}\n{valid_line}")
        with pytest.raises(UserError, match=r"a\.txt, line 1: .* is a spreadsheet error"):
            read_single_scene(tmp_path)


@pytest.mark.parametrize("label_format", ["rolabelimg", "coco", "labelme", "yolo"])
def test_reader_spreadsheet_error_as_class_is_rejected(tmp_path, label_format):
    write_labeled_image(tmp_path, label_format, [((30, 20, 20, 10, 0), "#REF!")])
    with pytest.raises(UserError, match="'#REF!' is a spreadsheet error"):
        read_single_scene(tmp_path)


def test_text_reader_comments_are_not_spreadsheet_errors(tmp_path):
    file, line = write_labeled_image(tmp_path, "dota"), "1 1 9 1 9 5 1 5 ###"
    write_file(file, f"#{line}\n## {line}\n#N/A means missing\n#TODO!\n#### 2024\n########\n{line}")
    assert read_single_scene(tmp_path).objects.names.tolist() == ["###"]
    write_file(file, f"{line}\n#N/A")
    with pytest.raises(UserError, match="line 2"):
        read_single_scene(tmp_path)
