"""Decoders against Pillow, and transforms against torchvision."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import sets
import torch
from PIL import Image
from probe import Refused, planes, read, transform

torchvision = pytest.importorskip("torchvision")
from torchvision.transforms import v2  # noqa: E402
from torchvision.transforms.v2 import functional  # noqa: E402

# The tolerances that docs/images.md states.
LEVEL = 1 / 255 + 1e-6  # for each scaling
NORMALIZED = 1e-6
PLACE = 1e-3


def one_file(root, content, name="image.jpg"):
    sets.write(root / "class" / name, content)
    return root


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, colour, rows, interlace=0, extra=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace))
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + data + chunk(b"IEND", b"")


def kinds_of_file():
    rgb = sets.picture(83, 61)
    four = np.dstack([rgb, sets.noise(61, 83)])
    rgba, cmyk = (Image.frombytes(mode, rgb.size, four.tobytes()) for mode in ("RGBA", "CMYK"))
    rotated = Image.Exif()
    rotated[0x0112] = 6
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    woven = [row for x, y, dx, dy in [*passes, (0, 1, 1, 2)] for row in four[y::dy, x::dx]]
    deep = sets.noise(61, 83 * 8)
    scans = sets.encode(rgb, progressive=True, subsampling=0).split(b"\xff\xda")
    return {
        "two scans only": b"\xff\xda".join(scans[:3]) + b"\xff\xd9",
        "4:4:4": sets.encode(rgb, subsampling=0),
        "4:2:2": sets.encode(rgb, subsampling=1),
        "4:2:0": sets.encode(rgb, subsampling=2),
        "progressive": sets.encode(rgb, progressive=True),
        "restarts": sets.encode(rgb, restart_marker_blocks=3),
        "RGB JPEG": sets.encode(rgb, keep_rgb=True),
        "grey JPEG": sets.encode(rgb.convert("L")),
        "CMYK": sets.encode(cmyk),
        "rotated by EXIF": sets.encode(rgb, exif=rotated),
        "trailing bytes": sets.encode(rgb) + b"more",
        "PNG": sets.encode(rgb, "PNG"),
        "alpha": sets.encode(rgba, "PNG"),
        "grey PNG": sets.encode(rgb.convert("L"), "PNG"),
        "grey and alpha": sets.encode(rgba.convert("LA"), "PNG"),
        "one bit": sets.encode(rgb.convert("1"), "PNG"),
        "palette": sets.encode(rgb.quantize(200), "PNG"),
        "transparent palette": sets.encode(rgb.quantize(13), "PNG", transparency=3),
        "transparent colour": sets.encode(rgb, "PNG", transparency=rgb.getpixel((0, 0))),
        "interlaced": png(83, 61, 8, 6, woven, interlace=1),
        "gamma": png(83, 61, 8, 6, four, extra=chunk(b"gAMA", struct.pack(">I", 100000))),
        "two bits": png(84, 61, 2, 0, deep[:, :21]),
        "16-bit grey and alpha": png(83, 61, 16, 4, deep[:, : 83 * 4]),
        "16-bit colour": png(83, 61, 16, 2, deep[:, : 83 * 6]),
        "WebP": sets.encode(rgb, "WEBP"),
        "coarse WebP": sets.encode(rgb, "WEBP", quality=5),
        "WebP with alpha": sets.encode(rgba, "WEBP", alpha_quality=50),
        "lossless WebP": sets.encode(rgb, "WEBP", lossless=True),
        "lossless WebP with alpha": sets.encode(rgba, "WEBP", lossless=True, exact=True),
        "WebP with a palette": sets.encode(rgb.quantize(3), "WEBP", lossless=True),
        "WebP rotated by EXIF": sets.encode(rgb, "WEBP", exif=rotated),
        "WebP with trailing bytes": sets.encode(rgb, "WEBP") + b"more",
    }


FILES = kinds_of_file()
PACKAGED = [
    *Path("/usr/share/backgrounds").rglob("*.jpg"),
    *Path("/usr/share").glob("go-*/src/image/testdata/video-*.jpeg"),
    *Path("/usr/share").glob("go-*/src/image/png/testdata/pngsuite/*.png"),
]


def assert_decodes_as_pillow(root, content, crops):
    image = Image.open(io.BytesIO(content))
    if image.mode == "I;16":  # which Pillow would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    pixels = np.asarray(image.convert("RGB"))
    assert np.array_equal(read(one_file(root, content)).samples[0]["image"], planes(pixels))
    # A lossless copy is decoded whole, and the same seeds give it the same crops.
    copy = sets.encode(Image.fromarray(pixels), "PNG", compress_level=0)
    for size in crops:
        crop = transform("RandomCrop", size)
        ours = read(one_file(root, content), crop, indices=[0] * crops[size]).samples
        whole = read(one_file(root, copy), crop, indices=[0] * crops[size]).samples
        assert all(np.array_equal(a["image"], b["image"]) for a, b in zip(ours, whole, strict=True))


@pytest.mark.parametrize("kind", FILES)
def test_a_file_and_its_parts_decode_as_in_pillow_whatever_its_name(tmp_path, kind):
    assert_decodes_as_pillow(tmp_path, FILES[kind], {1: 300, 17: 200, 50: 50})


@pytest.mark.parametrize("extra", [b"", chunk(b"tRNS", bytes(2))], ids=["opaque", "transparent"])
def test_16_bit_grey_is_scaled_like_16_bit_colour(tmp_path, extra):
    levels = np.arange(1 << 16).reshape(256, 256).astype(">u2")
    grey = read(one_file(tmp_path, png(256, 256, 16, 0, levels, extra=extra))).samples[0]["image"]
    colour = read(one_file(tmp_path, png(256, 256, 16, 2, levels.repeat(3, axis=1))))
    assert np.array_equal(grey, colour.samples[0]["image"])
    np.testing.assert_allclose(grey[0], levels / 65535, rtol=0, atol=LEVEL)


@pytest.mark.full
@pytest.mark.parametrize("file", sorted(PACKAGED), ids=lambda file: file.name)
def test_debians_images_decode_as_in_pillow(tmp_path, file):
    """From mate-backgrounds, lomiri-wallpapers-16.04 and golang-1.19-src."""
    try:
        width, _ = Image.open(file).convert("RGB").size
    except OSError:
        with pytest.raises(Refused, match=r"image\.jpg"):
            read(one_file(tmp_path, file.read_bytes()))
    else:
        assert_decodes_as_pillow(tmp_path, file.read_bytes(), {13: 200 if width < 500 else 2})


@pytest.mark.parametrize(
    "kind", ["4:2:0", "progressive", "restarts", "PNG", "WebP", "lossless WebP"]
)
@pytest.mark.parametrize("kept", [0.01, 0.1, 0.9])
def test_a_file_that_is_cut_off_fails_whichever_part_is_wanted(tmp_path, kind, kept):
    one_file(tmp_path, FILES[kind][: int(kept * len(FILES[kind]))])
    with pytest.raises(Refused, match=r"class/image\.jpg.*cut off"):
        read(tmp_path, transform("CenterCrop", 2))


def webp_with(at, content):
    whole = FILES["lossless WebP"]
    return whole[:at] + content + whole[at + len(content) :]


def huge_jpeg():
    at = FILES["4:2:0"].index(b"\xff\xc0") + 5
    return FILES["4:2:0"][:at] + struct.pack(">HH", 60000, 60000) + FILES["4:2:0"][at + 4 :]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is empty"),
        (b"<html>", "not a JPEG, PNG or WebP file"),
        (sets.encode(sets.picture(), "BMP"), "BMP file; convert it"),
        (
            sets.encode(
                sets.picture(), "WEBP", save_all=True, append_images=[sets.picture(seed=1)]
            ),
            "animated WebP file; save one of its frames",
        ),
        (webp_with(20, b"?"), "bad WebP: it is damaged"),
        (webp_with(25, b"\xff" * 200), "bad WebP: it is damaged"),
        (webp_with(21, struct.pack("<I", 2**28 - 1)), "outside the limit"),
        (huge_jpeg(), "outside the limit"),
        (png(60000, 60000, 8, 2, []), "outside the limit"),
        (png(10000, 10000, 8, 2, []), "too short for"),
    ],
    ids=range(10),
)
def test_what_is_no_image_is_refused_by_name(tmp_path, content, words):
    with pytest.raises(Refused, match=rf"class/image\.jpg.*{words}"):
        read(one_file(tmp_path, content), transform("CenterCrop", 2))


@pytest.mark.parametrize("shape", [(500, 375), (61, 83), (7, 5), (1, 1), (32, 32), (3, 200)])
@pytest.mark.parametrize(
    "steps",
    [
        [("Resize", 32)],
        [("Resize", [17, 90])],
        [("Resize", [1, 1])],
        [("Resize", [375, 100])],
        [("CenterCrop", 4)],
        [("CenterCrop", [66, 9])],
        [("Resize", 256), ("CenterCrop", 224)],
        [("Resize", 20), ("CenterCrop", 31)],
        [("CenterCrop", 40), ("Resize", [13, 55])],
        [("CenterCrop", 6), ("CenterCrop", 11), ("CenterCrop", [3, 10])],
        [("Resize", 50), ("CenterCrop", 41), ("Resize", 30), ("Resize", [9, 44])],
    ],
    ids=str,
)
def test_resizing_and_cropping_agree_with_torchvision(tmp_path, shape, steps):
    image = Image.fromarray(sets.noise(shape[1], shape[0], 3))
    one_file(tmp_path, sets.encode(image, "PNG"))
    ours = read(tmp_path, *(transform(*step) for step in steps)).samples[0]["image"]
    theirs = planes(v2.Compose([getattr(v2, name)(size) for name, size in steps])(image))
    scalings = sum(name == "Resize" for name, _ in steps)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=scalings * LEVEL)
    assert np.abs(ours - theirs).mean() <= LEVEL / 2 or ours.size < 100


def test_normalize_agrees_with_torchvision_padding_included(tmp_path):
    image = Image.open(io.BytesIO(FILES["PNG"]))
    for mean, std in [([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), ([0.5], [0.25])]:
        steps = transform("CenterCrop", 70), transform("Normalize", mean=mean, std=std)
        ours = read(one_file(tmp_path, FILES["PNG"]), *steps).samples[0]["image"]
        theirs = v2.Normalize(mean, std)(torch.tensor(planes(v2.CenterCrop(70)(image))))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=NORMALIZED)


WIDTH, HEIGHT = 90, 60


def random_parts(root, steps, count):
    """Samples, each with the top, left, height and width that it shows, and whether it is mirrored.

    Those follow from where two landmarks have gone.
    """
    corners = [0, 0] * 2 + [WIDTH - 1, HEIGHT - 1] * 3  # each the same as its mirror partner
    sets.celeba(root, count=3, landmarks=corners, width=WIDTH, height=HEIGHT)
    for sample in read(root, *steps, indices=[0] * count).samples:
        size = np.array(sample["image"].shape[:0:-1])
        first, last = sample["landmarks"][1:3].astype(float) + 0.5
        mirrored = first[0] > last[0]
        if mirrored:
            first[0], last[0] = size[0] - first[0], size[0] - last[0]
        scale = (last - first) / (WIDTH - 1, HEIGHT - 1)
        part = [*(0.5 - first / scale)[::-1], *(size / scale)[::-1]]
        np.testing.assert_allclose(part, np.round(part), atol=PLACE)
        yield sample, [round(value) for value in part], mirrored


FLIP = transform("RandomFlip")
RANDOM = {
    "resized crop": ([transform("RandomResizedCrop", [24, 40]), FLIP], LEVEL),
    "flip, then resized crop": ([FLIP, transform("RandomResizedCrop", [70, 64])], LEVEL),
    "padded crop": ([transform("RandomCrop", [50, 80], padding=9), FLIP], 0),
    "flips around a crop": ([FLIP, transform("RandomCrop", 21, padding=30), FLIP], 0),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_transforms_and_their_boxes_agree_with_torchvision(tmp_path, name):
    steps, tolerance = RANDOM[name]
    parts = list(random_parts(tmp_path / "faces", steps, 200))
    image = Image.open(tmp_path / "faces/celeba/img_align_celeba/000001.jpg")
    boxes = [[0, 0, 90, 60], [5.5, 7.25, 20, 10], [60, 40, 25, 15], [30, 30, 0, 5]]
    sets.coco(tmp_path / "coco", boxes=boxes, width=WIDTH, height=HEIGHT)
    detections = read(tmp_path / "coco", *steps, indices=[0] * 200).samples
    corners = torchvision.tv_tensors.BoundingBoxes(
        [[x, y, x + w, y + h] for x, y, w, h in boxes], format="XYXY", canvas_size=(HEIGHT, WIDTH)
    )
    for (sample, part, mirrored), detection in zip(parts, detections, strict=True):
        size = sample["image"].shape[1:]
        theirs = [functional.resized_crop(each, *part, size) for each in (image, corners)]
        if mirrored:
            theirs = [functional.horizontal_flip(each) for each in theirs]
        np.testing.assert_allclose(sample["image"], planes(theirs[0]), rtol=0, atol=tolerance)
        clipped = functional.clamp_bounding_boxes(theirs[1]).numpy()
        seen = (clipped[:, 2:] > clipped[:, :2]).all(axis=1)
        np.testing.assert_allclose(detection["boxes"], clipped[seen], rtol=0, atol=PLACE)
        assert detection["labels"].tolist() == np.array([2, 0, 1, 2])[seen].tolist()


@pytest.mark.parametrize("settings", [{}, {"scale": (0.9, 1), "ratio": (0.5, 1.4)}], ids=str)
def test_random_resized_crops_are_spread_as_torchvisions(tmp_path, settings):
    steps = [
        transform("RandomResizedCrop", 8, **settings),
        transform("RandomFlip", probability=0.3),
    ]
    _, parts, flips = zip(*random_parts(tmp_path, steps, 3000), strict=True)
    torch.manual_seed(0)
    crop = torchvision.transforms.RandomResizedCrop(8, **settings)
    image = torch.empty(3, HEIGHT, WIDTH)
    theirs = [crop.get_params(image, crop.scale, crop.ratio) for _ in parts]
    assert scipy.stats.ks_2samp(parts, theirs).pvalue.min() > 0.001
    assert scipy.stats.binomtest(sum(flips), len(flips), 0.3).pvalue > 0.001


def test_a_random_crop_takes_every_place_equally_often(tmp_path):
    steps = [transform("RandomCrop", [HEIGHT, WIDTH], padding=2)]
    places = [part[:2] for _, part, _ in random_parts(tmp_path, steps, 1000)]
    found, counts = np.unique(places, axis=0, return_counts=True)
    assert found.tolist() == [[y, x] for y in range(-2, 3) for x in range(-2, 3)]
    assert scipy.stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("is_last", "value"), [(True, 0), (False, -2)])
def test_cutout_clears_a_rectangle_that_may_overhang(tmp_path, is_last, value):
    one_file(tmp_path, sets.encode(Image.new("RGB", (12, 10), "white"), "PNG"))
    steps = [transform("Cutout", [4, 6]), FLIP, transform("Normalize", mean=[0.5], std=[0.25])]
    shapes = set()
    for sample in read(tmp_path, *steps[:: -1 if is_last else 1], indices=[0] * 1000).samples:
        rows, columns = np.nonzero(sample["image"][0] == value)
        place = rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1
        erased = functional.erase(torch.full((3, 10, 12), 2.0), *place, torch.tensor(value))
        assert np.array_equal(sample["image"], erased)
        shapes.add(place[2:])
    assert shapes == {(height, width) for height in range(2, 5) for width in range(3, 7)}


def test_images_of_other_sizes_are_refused_by_name(tmp_path):
    sets.files(tmp_path, ["a/1.jpg"])
    sets.files(tmp_path, ["a/2.jpg"], width=20)
    with pytest.raises(Refused, match=r"2\.jpg.*30 x 20 pixels, not 30 x 40; add a crop"):
        read(tmp_path)
    with pytest.raises(Refused, match=r"2\.jpg.*does not fit.*put a Resize before it"):
        read(tmp_path, transform("RandomCrop", 25))


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([transform("Resize", 0)], r"\[Resize\] size is 0; use 1 to 8192"),
        ([transform("RandomCrop", 4, padding=-1)], "padding is -1"),
        ([transform("RandomResizedCrop", 4, scale=(0.5, 0.1))], "the most scale is 0.1"),
        ([transform("RandomFlip", probability=50)], "probability is 50"),
        ([transform("Normalize", mean=[0, 0], std=[1])], "2 values for images of 3"),
        ([transform("Normalize", mean=[0], std=[0])], "std is 0"),
        ([transform("Cutout", 2), transform("Resize", 4)], "after Cutout; resize and crop first"),
    ],
)
def test_bad_transforms_are_refused_before_any_sample_is_read(tmp_path, steps, words):
    with pytest.raises(Refused, match=words):
        read(one_file(tmp_path, FILES["PNG"]), *steps, indices=[])
