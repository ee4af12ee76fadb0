"""Landmarks and boxes stay on what they mark."""

import io
import json

import numpy as np
import pytest
import sets
from PIL import Image, ImageOps
from probe import Refused, planes, read, transform

FLIP = transform("RandomFlip", probability=1)
# In an image of 40 x 30: the left and right eye, the nose, and the mouth's left and right corner.
FACE = np.array([[10, 8], [24, 9], [18, 15], [12, 22], [23, 24]])
MIRRORED = np.array([[15, 9], [29, 8], [21, 15], [16, 24], [27, 22]])
DOUBLE, HALVE = transform("Resize", 60), transform("Resize", 30)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([FLIP], MIRRORED),
        ([FLIP, FLIP], FACE),
        ([FLIP, DOUBLE, HALVE], MIRRORED),
        ([FLIP, DOUBLE, HALVE, FLIP], FACE),
        ([transform("CenterCrop", [10, 50]), FLIP, transform("Cutout", 4)], MIRRORED - (-5, 10)),
    ],
    ids=["one flip", "two", "one before scalings", "two around them", "after a crop"],
)
def test_a_flip_swaps_left_and_right_landmarks(tmp_path, steps, expected):
    sets.celeba(tmp_path, count=3, landmarks=FACE.ravel())
    np.testing.assert_allclose(read(tmp_path, *steps).samples[0]["landmarks"], expected, atol=1e-4)


def photograph(orientation, kind="JPEG", endian=">"):
    """A file, and its pixels as stored and as a viewer shows them."""
    content = sets.encode(sets.picture(), kind, exif=sets.exif(orientation, endian))
    stored = Image.open(io.BytesIO(content))
    return content, stored, ImageOps.exif_transpose(stored)


def annotated(root, content, size, layout="COCO"):
    """A set of one image with a box, which was drawn on an image of `size`."""
    if layout == "VOC":
        box = "<xmin>2</xmin><ymin>3</ymin><xmax>22</xmax><ymax>28</ymax>"
        noted = "<size><width>{}</width><height>{}</height></size>".format(*size or (0, 0))
        thing = f"<object><name>cat</name><bndbox>{box}</bndbox></object>"
        sets.write(root / "Annotations/a.xml", f"<annotation>{noted}{thing}</annotation>")
        sets.write(root / "ImageSets/Main/train.txt", "a")
        sets.write(root / "JPEGImages/a.jpg", content)
        return root
    noted = {"width": size[0], "height": size[1]} if size else {}
    instances = {
        "images": [{"id": 1, "file_name": "a.jpg", **noted}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [2, 3, 20, 25]}],
    }
    sets.write(root / "annotations/instances_train.json", json.dumps(instances))
    sets.write(root / "train/a.jpg", content)
    return root


def assert_reads_like(root, image, **options):
    """The same pixels and boxes as from a copy of `image` without EXIF data."""
    plain = Image.fromarray(np.asarray(image))
    clean = annotated(root / "clean", sets.encode(plain, "PNG"), image.size)
    for steps in ([], [transform("RandomCrop", [7, 12]), transform("RandomFlip")]):
        ours = read(root, *steps, indices=[0] * 20, **options).samples
        for a, b in zip(ours, read(clean, *steps, indices=[0] * 20).samples, strict=True):
            assert np.array_equal(a["image"], b["image"])
            assert np.array_equal(a["boxes"], b["boxes"])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize(
    ("layout", "kind", "endian"),
    [("COCO", "JPEG", ">"), ("VOC", "JPEG", "<"), ("COCO", "PNG", ">"), ("COCO", "WEBP", "<")],
)
def test_the_noted_size_tells_how_a_photograph_was_annotated(
    tmp_path, orientation, layout, kind, endian
):
    content, stored, upright = photograph(orientation, kind, endian)
    for image in (stored, upright):
        assert_reads_like(annotated(tmp_path, content, image.size, layout), image)


@pytest.mark.parametrize(
    ("orientation", "size"), [(2, (40, 30)), (3, (40, 30)), (4, None), (6, None)]
)
def test_where_it_cannot_tell_the_user_must(tmp_path, orientation, size):
    content, stored, upright = photograph(orientation)
    with pytest.raises(Refused, match=rf"a\.jpg.*orientation {orientation}.*set apply_exif"):
        read(annotated(tmp_path, content, size))
    assert_reads_like(tmp_path, upright, apply_exif=True)
    assert_reads_like(tmp_path, stored, apply_exif=False)


def test_landmarks_on_a_turned_photograph_are_refused(tmp_path):
    sets.write(sets.celeba(tmp_path) / "img_align_celeba/000001.jpg", photograph(6)[0])
    with pytest.raises(Refused, match=r"000001\.jpg.*orientation 6"):
        read(tmp_path)


@pytest.mark.parametrize("orientation", [0, 1, 9])
def test_an_orientation_that_turns_nothing_is_no_obstacle(tmp_path, orientation):
    content, stored, _ = photograph(orientation)
    assert_reads_like(annotated(tmp_path, content, None), stored)


@pytest.mark.parametrize("layout", ["COCO", "VOC"])
def test_an_image_that_was_resized_after_annotating_is_refused(tmp_path, layout):
    annotated(tmp_path, sets.encode(sets.picture()), (80, 60), layout)
    with pytest.raises(
        Refused, match=r"a\.jpg.*30 x 40 pixels, but its boxes were drawn on 60 x 80"
    ):
        read(tmp_path)


def test_images_without_positions_are_turned_on_request(tmp_path):
    content, stored, upright = photograph(6)
    sets.write(tmp_path / "class/a.jpg", content)
    assert np.array_equal(read(tmp_path).samples[0]["image"], planes(stored))
    assert np.array_equal(read(tmp_path, apply_exif=True).samples[0]["image"], planes(upright))
