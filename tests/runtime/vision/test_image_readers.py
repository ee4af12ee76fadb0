"""The readers of image data sets: against torchvision's own classes, and on faulty folders."""

import gzip
import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import sets
import torch
from probe import Refused, planes, read

datasets = pytest.importorskip("torchvision.datasets")
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(autouse=True)
def without_checksums(monkeypatch):
    """torchvision knows the real files' MD5 sums."""
    monkeypatch.setattr(datasets.utils, "check_md5", lambda *_, **__: True)


def assert_same(ours, theirs, label=lambda target: target):
    assert len(ours.samples) == len(theirs) > 0
    for sample, (image, _) in zip(ours.samples, theirs, strict=True):
        np.testing.assert_array_equal(sample["image"], planes(image))
    if label:
        expected = [label(target) for _, target in theirs]
        assert [sample["label"] for sample in ours.samples] == ours.labels == expected


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST"])
@pytest.mark.parametrize("split", ["train", "test"])
def test_mnist_plain_and_gzipped(tmp_path, name, split):
    sets.mnist(tmp_path / name / "raw")
    sets.mnist(tmp_path / "gzipped", gzipped=True)
    theirs = getattr(datasets, name)(tmp_path, train=split == "train")
    ours = read(tmp_path, split=split)
    assert_same(ours, theirs)
    assert ours.classes == [each.split(" - ")[0] for each in theirs.classes]
    assert_same(read(tmp_path / "gzipped", split=split), theirs)


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize("split", ["train", "test"])
def test_the_real_fashion_mnist(tmp_path, split):
    for file in FASHION.glob("*.gz"):
        sets.write(tmp_path / "FashionMNIST/raw" / file.stem, gzip.decompress(file.read_bytes()))
    theirs = datasets.FashionMNIST(tmp_path, train=split == "train")
    ours = read(FASHION, split=split)
    assert (ours.format, ours.classes) == ("Fashion-MNIST", theirs.classes)
    assert ours.labels == theirs.targets.tolist()
    images = np.concatenate([sample["image"] for sample in ours.samples])
    assert np.array_equal(images, theirs.data.numpy() / np.float32(255))


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("protocol", ["python2", 2, 3, 4, 5, None])
@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
def test_cifar_in_every_form(tmp_path, classes, protocol):
    sets.cifar(tmp_path / "ours", classes, protocol)
    sets.cifar(tmp_path / "theirs", classes, protocol or 4)
    for split in ("train", "test"):
        theirs = getattr(datasets, f"CIFAR{classes}")(tmp_path / "theirs", train=split == "train")
        ours = read(tmp_path / "ours", split=split)
        assert_same(ours, theirs)
        assert (ours.format, ours.classes) == (f"CIFAR-{classes}", theirs.classes)


@pytest.mark.parametrize("protocol", ["python2", None])
def test_cifar_100_has_coarse_labels_and_long_lists(tmp_path, protocol):
    folder = sets.cifar(tmp_path, 100, protocol, count=2100)
    ours = read(folder, label="coarse", indices=[2099])
    assert ours.labels == (sets.noise(2100, seed=20) % 20).tolist()
    assert len(ours.classes) == 20
    assert np.array_equal(ours.samples[0]["image"].ravel() * 255, sets.noise(2100, 3072)[-1])


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("labels", [np.array([7, 0, 99]), list(np.array([7, 0, 99], np.int32))])
def test_cifar_labels_may_be_numpy_values(tmp_path, protocol, labels):
    folder = sets.cifar(tmp_path, 100)
    entry = {b"data": sets.noise(3, 3072), b"fine_labels": labels}
    sets.write(folder / "train", pickle.dumps(entry, protocol))
    assert read(tmp_path).labels == [7, 0, 99]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_is_never_run(tmp_path, protocol):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    sets.write(sets.cifar(tmp_path, 10) / "data_batch_2", pickle.dumps({"data": Call()}, protocol))
    with pytest.raises(Refused, match=r"data_batch_2.*would run 'mkdir'"):
        read(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize(("label_type", "count"), [(np.uint8, 11), (np.uint8, 3), (float, 11)])
def test_svhn(tmp_path, compressed, label_type, count):
    sets.svhn(tmp_path, compressed, label_type, count)
    for split in ("train", "test", "extra"):
        assert_same(read(tmp_path, split=split), datasets.SVHN(tmp_path, split))


@pytest.mark.parametrize("split", ["train", "test", "unlabeled", "train+unlabeled"])
def test_stl10(tmp_path, split):
    sets.stl10(tmp_path)
    ours, theirs = read(tmp_path, split=split), datasets.STL10(tmp_path, split)
    assert_same(ours, theirs)
    assert ours.classes == theirs.classes


def test_an_image_folder_has_torchvisions_order(tmp_path):
    root = tmp_path / "set é"
    names = ["b/2.jpg", "b/10.JPG", "b/z/1.jpeg", "b/z-y/1.png", "b/z/a/1.jpg", "b/a b/é.jpg"]
    sets.files(root, [*names, "B/1.jpg", "train/1.jpg", "é/1.jpg", "b/.1.jpg", "stray.jpg"])
    sets.files(tmp_path / "elsewhere", ["1.jpg"])
    (root / "b" / "link").symlink_to(tmp_path / "elsewhere")
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    sets.write(root / "b" / "notes.txt", "no image")
    ours, theirs = read(root), datasets.ImageFolder(root)
    assert_same(ours, theirs)
    assert (ours.classes, ours.splits) == (theirs.classes, ["train"])


@pytest.mark.parametrize("split", ["train", "val"])
def test_imagenet(tmp_path, split):
    wnids = ["n02105855", "n01440764"]
    sets.files(tmp_path / split, [f"{wnid}/{wnid}_{i}.JPEG" for wnid in wnids for i in (9, 10)])
    sets.write(tmp_path / split / wnids[0] / "png.JPEG", sets.encode(sets.picture(), "PNG"))
    torch.save(({wnid: ("a name",) for wnid in wnids}, wnids), tmp_path / "meta.bin")
    ours, theirs = read(tmp_path, split=split), datasets.ImageNet(tmp_path, split)
    assert_same(ours, theirs)
    assert ours.classes == theirs.wnids


def test_splits_are_never_taken_for_classes(tmp_path):
    sets.files(tmp_path / "a", [f"{split}/{c}/1.jpg" for split in ("train", "dev") for c in "xy"])
    assert read(tmp_path / "a").classes == ["x", "y"]
    sets.files(tmp_path / "b", [f"{split}/{c}/1.jpg" for split in ("Train", "Test") for c in "xy"])
    with pytest.raises(Refused, match="Test' looks like a split"):
        read(tmp_path / "b")


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["training/x", "training/y", "testing/x", "testing/y"], "testing' looks like a split"),
        (["train/x", "train/y", "more/x", "more/y"], "train' looks like a split"),
        (["train_images", "test_images"], "test_images' looks like a split"),
        (["Val/x", "Val/y", "Test/x", "Test/y"], "Test' looks like a split"),
        (["x/train", "x/test", "y/train", "y/test"], "x/test' looks held out"),
    ],
)
def test_splits_under_other_names_or_inside_classes_are_refused(tmp_path, folders, words):
    sets.files(tmp_path, [f"{folder}/1.jpg" for folder in folders])
    with pytest.raises(Refused, match=words):
        read(tmp_path)


@pytest.mark.parametrize(
    "folders",
    [
        ["valid", "invalid"],
        ["bullet train", "freight train"],
        ["bullet train", "test tube", "x", "y", "z"],
        ["train/1", "train/2", "car/1", "car/2", "bus/1"],
    ],
)
def test_a_class_may_be_named_like_a_split(tmp_path, folders):
    sets.files(tmp_path, [f"{folder}/1.jpg" for folder in folders])
    assert read(tmp_path).classes == datasets.ImageFolder(tmp_path).classes


@pytest.mark.parametrize("splits", [["dev", "test"], ["val"]])
def test_held_out_folders_alone_are_no_training_split(tmp_path, splits):
    sets.files(tmp_path, [f"{split}/{c}/1.jpg" for split in splits for c in "xy"])
    with pytest.raises(Refused, match=f"no split 'train'; use one of '{splits[0]}'"):
        read(tmp_path)
    by_split, by_folder = read(tmp_path, split=splits[0]), read(tmp_path / splits[0])
    assert by_split.splits == splits
    assert by_split.classes == by_folder.classes == ["x", "y"]


def test_splits_share_the_training_labels(tmp_path):
    sets.files(tmp_path, ["train/a/1.jpg", "train/b/1.jpg", "valid/b/1.jpg", "test/c/1.jpg"])
    assert read(tmp_path, split="val").labels == [1]
    with pytest.raises(Refused, match=r"test/c' is missing from '.*train'"):
        read(tmp_path, split="test")


def test_the_litter_of_other_programs_is_passed_over(tmp_path):
    sets.files(tmp_path, [f"{split}/{c}/1.jpg" for split in ("train", "val") for c in "ab"])
    clean = read(tmp_path)
    litter = [".ipynb_checkpoints", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"]
    for place in ("", "train", "val", "train/a"):
        sets.files(tmp_path / place, [f"{name}/plot.jpg" for name in litter])
    for place in ("", "train"):
        sets.write(tmp_path / place / "run/checkpoints/lock", "")
        sets.write(tmp_path / place / "export/model.safetensors", "")
    for name in ("._1.jpg", ".DS_Store", "Thumbs.db", "BMW.txt", "README"):
        sets.write(tmp_path / "train/a" / name, "BMW, and other text")
    sets.files(tmp_path / "train", ["preview.jpg", "a/1.jpg.bak"])
    sets.write(tmp_path / "train/a/1.gif", sets.encode(sets.picture(), "GIF"))
    ours = read(tmp_path)
    assert (ours.classes, ours.splits) == (["a", "b"], ["train", "val"])
    assert ours.labels == read(tmp_path, split="val").labels == [0, 1]
    assert ours.fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("2.gif", sets.encode(sets.picture(), "GIF"), r"\(GIF\); convert it"),
        ("2.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", r"\(HEIF\); convert it"),
        ("2", sets.encode(sets.picture()), r"\(JPEG\); end its name in"),
        ("2.png?raw=1", sets.encode(sets.picture(), "PNG"), r"\(PNG\); end its name in"),
        ("2.webp!small", sets.encode(sets.picture(), "WEBP"), r"\(WebP\); end its name in"),
        ("2.bmp", sets.encode(sets.picture(), "BMP"), "BMP file; convert it"),
    ],
    ids=range(6),
)
def test_no_image_is_left_out_for_its_name(tmp_path, name, content, words):
    sets.files(tmp_path, ["a/1.jpg", "b/1.jfif"])
    assert read(tmp_path).labels == [0, 1]
    sets.write(tmp_path / "a" / name, content)
    with pytest.raises(Refused, match=f"a/2.*{words}"):
        read(tmp_path)


def test_many_images_outside_the_class_folders_are_refused(tmp_path):
    sets.files(tmp_path, ["a/1.jpg", "b/1.jpg", "1.jpg", "2.jpg"])
    with pytest.raises(Refused, match="has 2 images outside its class folders"):
        read(tmp_path)


@pytest.mark.parametrize("size", ["256", "large"])
@pytest.mark.parametrize("split", ["train-standard", "val", "test"])
def test_places365(tmp_path, size, split):
    sets.places365(tmp_path, size)
    theirs = datasets.Places365(tmp_path, split, small=size == "256")
    ours = read(tmp_path, split=split.split("-")[0])
    assert_same(ours, theirs, lambda target: -1 if target is None else target)
    assert ours.classes == theirs.classes


@pytest.mark.parametrize("split", ["train", "valid", "test", "all"])
def test_celeba(tmp_path, split):
    sets.celeba(tmp_path)
    theirs = datasets.CelebA(tmp_path, split, ["identity", "attr", "bbox", "landmarks"])
    ours = read(tmp_path, split=split)
    assert_same(ours, theirs, lambda target: target[0].item())
    for sample, (_, target) in zip(ours.samples, theirs, strict=True):
        for field, values in zip(
            ("attributes", "original_box", "landmarks"), target[1:], strict=True
        ):
            assert sample[field].ravel().tolist() == values.tolist()
    smiling = theirs.attr[:, theirs.attr_names.index("Smiling")]
    assert read(tmp_path, split=split, label="Smiling").labels == smiling.tolist()


def test_coco(tmp_path):
    annotations = sets.coco(tmp_path)
    theirs = datasets.CocoDetection(tmp_path / "train2017", annotations)
    ids = sorted(theirs.coco.cats)
    for ours in (read(tmp_path), read(tmp_path / "train2017", annotations=annotations)):
        assert_same(ours, theirs, label=None)
        assert [sample["image_id"] for sample in ours.samples] == theirs.ids
        assert ours.classes == [theirs.coco.cats[i]["name"] for i in ids]
        for sample, (_, objects) in zip(ours.samples, theirs, strict=True):
            boxes = [each["bbox"] for each in objects]
            assert sample["boxes"].tolist() == [[x, y, x + w, y + h] for x, y, w, h in boxes]
            categories = [each["category_id"] for each in objects]
            assert sample["category_ids"].tolist() == categories
            assert [ids[label] for label in sample["labels"]] == categories
            assert sample["crowd"].tolist() == [each["iscrowd"] for each in objects]


@pytest.mark.parametrize("year", ["2007", "2011", "2012"])
@pytest.mark.parametrize("split", ["train", "val", "trainval"])
def test_pascal_voc(tmp_path, year, split):
    sets.voc(tmp_path, datasets.voc.DATASET_YEAR_DICT[year]["base_dir"])
    ours, theirs = read(tmp_path, split=split), datasets.VOCDetection(tmp_path, year, split)
    assert_same(ours, theirs, label=None)
    for sample, (_, target) in zip(ours.samples, theirs, strict=True):
        objects = target["annotation"]["object"]
        corners = ("xmin", "ymin", "xmax", "ymax")
        boxes = [[float(each["bndbox"][corner]) for corner in corners] for each in objects]
        assert sample["boxes"].tolist() == boxes
        assert [ours.classes[i] for i in sample["labels"]] == [each["name"] for each in objects]
        assert sample["difficult"].tolist() == [each.get("difficult") == "1" for each in objects]


def test_a_list_may_have_a_byte_order_mark_but_utf16_is_named(tmp_path):
    listing = sets.voc(tmp_path) / "ImageSets" / "Main" / "train.txt"
    listing.write_bytes("000005\r\n000012\r\n".encode("utf-8-sig"))
    assert [len(sample["labels"]) for sample in read(tmp_path).samples] == [2, 1]
    listing.write_text("000005\n", encoding="utf-16")
    with pytest.raises(Refused, match=r"train\.txt.*UTF-16"):
        read(tmp_path)


@pytest.mark.parametrize("layout", ["{}-{}.tar", "{}/{}.tgz"])
def test_shards_give_what_their_folder_gives_and_keep_validation_apart(tmp_path, layout):
    root = tmp_path / "test {shards}"
    for split, count in {"train": 4, "val": 2}.items():
        sets.files(tmp_path / split, [f"{i % 2}/{i}.jpg" for i in range(count)])
        for label, field in enumerate(["webp" if split == "val" else "jpg", "input.png"]):
            members = {}
            for file in sorted((tmp_path / split / str(label)).iterdir()):
                members[f"{file.stem}.cls"] = str(label).encode()
                members[f"{file.stem}.{field}"] = file.read_bytes()
            sets.shard(root / layout.format(split, label), members)
    for split in ("train", "val"):
        ours = read(root, split=split)
        assert_same(ours, datasets.ImageFolder(tmp_path / split))
        assert (ours.format, ours.classes, ours.splits) == (
            "WebDataset",
            ["0", "1"],
            ["train", "val"],
        )
    pattern = root.rename(tmp_path / "plain") / layout.format("val", "{0..1}")
    assert_same(read(pattern), datasets.ImageFolder(tmp_path / "val"))


def test_held_out_shards_alone_are_trained_on_only_by_name(tmp_path):
    sets.shard(tmp_path / "val-0.tar", {"a.cls": b"1", "a.jpg": sets.encode(sets.picture())})
    for path in (tmp_path, tmp_path / "*.tar"):
        with pytest.raises(Refused, match="no split 'train', only 'val'"):
            read(path)
        assert read(path, split="val").labels == [1]
    for name in ("val-0.tar", "val-*.tar"):
        assert read(tmp_path / name).labels == [1]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"b.cls": b"1", "b.jpg": sets.encode(sets.picture())[:-9]}, "cut off"),
        ({"b.cls": b"1"}, "no member jpg"),
        ({"b.jpg": sets.encode(sets.picture())}, "no member cls"),
    ],
)
def test_a_bad_sample_in_a_shard_is_named(tmp_path, members, words):
    sets.shard(tmp_path / "0.tar", {"a.cls": b"0", "a.jpg": sets.encode(sets.picture())} | members)
    with pytest.raises(Refused, match=rf"0\.tar: b'.*{words}"):
        read(tmp_path)


WRITERS = {
    "mnist": sets.mnist,
    "gzipped": lambda root: sets.mnist(root, gzipped=True),
    "pickle": lambda root: sets.cifar(root, 10),
    "binary": lambda root: sets.cifar(root, 10, None),
    "svhn": sets.svhn,
    "stl10": sets.stl10,
    "places365": sets.places365,
    "celeba": sets.celeba,
    "coco": sets.coco,
    "voc": sets.voc,
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mnist", "train-images-idx3-ubyte"),
        ("mnist", "train-labels-idx1-ubyte"),
        ("gzipped", "train-images-idx3-ubyte.gz"),
        ("pickle", "data_batch_3"),
        ("pickle", "batches.meta"),
        ("binary", "data_batch_5.bin"),
        ("svhn", "train_32x32.mat"),
        ("stl10", "train_X.bin"),
        ("stl10", "train_y.bin"),
        ("places365", "places365_train_standard.txt"),
        ("celeba", "list_attr_celeba.txt"),
        ("coco", "instances_train2017.json"),
        ("voc", "000005.xml"),
    ],
)
def test_a_file_that_is_cut_off_is_named(tmp_path, kind, name):
    WRITERS[kind](tmp_path)
    file = next(tmp_path.rglob(name))
    os.truncate(file, file.stat().st_size - 5 if file.stat().st_size > 5 else 1)
    with pytest.raises(Refused, match=f"cannot read '.*{name}'"):
        read(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("count", "words"), [(2**32 - 1, "the limit is"), (2**22, "announces|hold")]
)
def test_a_size_in_a_header_is_not_trusted(tmp_path, pack, count, words):
    sets.mnist(tmp_path)
    sets.write(tmp_path / "train-images-idx3-ubyte", pack(struct.pack(">4I", 0x803, count, 28, 28)))
    with pytest.raises(Refused, match=words):
        read(tmp_path)


def test_coco_captions_and_unknown_categories_are_refused(tmp_path):
    file = sets.coco(tmp_path)
    content = json.loads(file.read_text())
    for annotation, words in [
        ({"image_id": 9, "caption": "a dog"}, "use a file of instances"),
        (
            {"image_id": 9, "category_id": 2, "bbox": [0, 0, 1, 1]},
            "category 2, which is not listed",
        ),
    ]:
        sets.write(file, json.dumps(content | {"annotations": [annotation]}))
        with pytest.raises(Refused, match=words):
            read(tmp_path)


def test_what_is_unclear_is_refused_with_the_choices(tmp_path):
    with pytest.raises(Refused, match="there is no folder"):
        read(tmp_path / "absent")
    with pytest.raises(Refused, match="neither a known data set"):
        read(tmp_path)
    folder = sets.voc(tmp_path)
    with pytest.raises(Refused, match="one kind of label"):
        read(tmp_path, label="coarse")
    (folder / "ImageSets/Main/train.txt").unlink()
    with pytest.raises(Refused, match="no split 'train'; use one of 'val', 'trainval'"):
        read(tmp_path)
    sets.cifar(tmp_path, 10)
    with pytest.raises(Refused, match=r"several data sets.*cifar-10-batches-py.*VOC2012"):
        read(tmp_path)


def test_a_faulty_tree_is_refused(tmp_path):
    sets.files(tmp_path, ["train/a/1.jpg", "val/flat.jpg"])
    with pytest.raises(Refused, match="val' has no class folders"):
        read(tmp_path, split="val")
    (tmp_path / "train/b").mkdir()
    with pytest.raises(Refused, match="b' is taken for a class, but has no images"):
        read(tmp_path)
    (tmp_path / "train/b/loop").symlink_to(tmp_path / "train")
    with pytest.raises(Refused, match="loop' links to a folder that holds it"):
        read(tmp_path)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_fingerprint_outlasts_a_move(tmp_path, kind):
    (tmp_path / "here").mkdir()
    WRITERS[kind](tmp_path / "here")
    before = read(tmp_path / "here").fingerprint
    assert read(shutil.move(tmp_path / "here", tmp_path / "there")).fingerprint == before


def test_fingerprints_tell_sets_apart_and_never_change(tmp_path):
    """Checkpoints hold these values."""

    def of_arrays(pixel, label):
        pixels, labels = np.full((2, 28, 28), pixel, np.uint8), np.array([3, label], np.uint8)
        sets.write(tmp_path / "arrays/train-images-idx3-ubyte", sets.idx(pixels))
        sets.write(tmp_path / "arrays/train-labels-idx1-ubyte", sets.idx(labels))
        return read(tmp_path / "arrays").fingerprint

    assert of_arrays(1, 1) == "images 5280e2f55b7ac50"
    assert len({of_arrays(1, 1), of_arrays(2, 1), of_arrays(1, 2)}) == 3
    sets.coco(tmp_path / "coco")
    assert read(tmp_path / "coco").fingerprint == "images 9235ea20cf533489"
    sets.files(tmp_path / "files", ["a/1.jpg", "b/2.jpg"])
    assert read(tmp_path / "files").fingerprint == "images 9fc4525bcb77a3c5"
    (tmp_path / "files/b/2.jpg").rename(tmp_path / "files/b/3.jpg")
    assert read(tmp_path / "files").fingerprint != "images 9fc4525bcb77a3c5"
