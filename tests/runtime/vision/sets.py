"""Writes small data sets in the layouts that torchvision leaves on disk."""

import gzip
import io
import json
import pickle
import struct
import tarfile
from typing import ClassVar

import numpy as np
import scipy.io
from PIL import Image

ATTRIBUTES = [f"Trait_{i}" for i in range(39)] + ["Smiling"]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, dtype=np.uint8)


def picture(width=40, height=30, seed=0):
    """Patches of colour with some grain."""
    coarse = Image.fromarray(noise(height // 6 + 1, width // 6 + 1, 3, seed=seed))
    patches = np.asarray(coarse.resize((width, height), Image.Resampling.NEAREST))
    return Image.fromarray(patches // 4 * 3 + noise(height, width, 3, seed=seed) // 4)


def encode(image, kind="JPEG", **settings):
    stream = io.BytesIO()
    image.save(stream, kind, **settings)
    return stream.getvalue()


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F] = "a camera"
    tags[0x0112] = orientation
    return tags.tobytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def mnist(folder, gzipped=False, count=7):
    for seed, stem in enumerate(["train", "t10k"]):
        files = {
            "images-idx3": noise(count + seed, 28, 28, seed=seed),
            "labels-idx1": noise(count + seed, seed=seed) % 10,
        }
        for name, array in files.items():
            content = gzip.compress(idx(array)) if gzipped else idx(array)
            write(folder / f"{stem}-{name}-ubyte{'.gz' * gzipped}", content)


class Python2Pickler(pickle._Pickler):
    """Python 2 has one type for text and bytes, and its NumPy has other names."""

    def save_string(self, value):
        raw = value.encode() if isinstance(value, str) else value
        short = len(raw) < 256
        self.write(struct.pack("<cB" if short else "<cI", b"U" if short else b"T", len(raw)) + raw)
        self.memoize(value)

    def save_global(self, value, name=None):
        module = value.__module__.replace("._core", ".core")
        self.write(f"c{module}\n{value.__name__}\n".encode())
        self.memoize(value)

    dispatch: ClassVar = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def pickled(value, protocol):
    if protocol != "python2":
        return pickle.dumps(value, protocol)
    stream = io.BytesIO()
    Python2Pickler(stream, 2).dump(value)
    return stream.getvalue()


def cifar(root, classes, protocol="python2", count=3):
    """With the protocol None, the binary form."""
    if classes == 10:
        folder = root / ("cifar-10-batches-py" if protocol else "cifar-10-batches-bin")
        batches = [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"]
        kinds = {"": 10}
    else:
        folder = root / ("cifar-100-python" if protocol else "cifar-100-binary")
        batches = ["train", "test"]
        kinds = {"coarse_": 20, "fine_": 100}
    for seed, batch in enumerate(batches):
        data = noise(count, 3072, seed=seed)
        labels = {kind: noise(count, seed=seed + most) % most for kind, most in kinds.items()}
        if protocol:
            entry = {"batch_label": batch, "data": data}
            entry |= {f"{kind}labels": values.tolist() for kind, values in labels.items()}
            entry["filenames"] = [f"{i}.png" for i in range(count)]
            write(folder / batch, pickled(entry, protocol))
        else:
            write(folder / f"{batch}.bin", np.column_stack([*labels.values(), data]).tobytes())
    names = {f"{kind}label_names": [f"{kind}{i}" for i in range(n)] for kind, n in kinds.items()}
    if protocol:
        write(folder / ("batches.meta" if classes == 10 else "meta"), pickled(names, protocol))
    else:
        for key, lines in names.items():
            name = "batches.meta" if classes == 10 else key
            write(folder / f"{name}.txt", "\n".join(lines) + "\n\n")
    return folder


def svhn(root, compressed=True, label_type=np.uint8, count=11):
    for seed, split in enumerate(["train", "test", "extra"]):
        labels = ((np.arange(count) + seed) % 10 + 1).astype(label_type)[:, None]
        variables = {"X": noise(32, 32, 3, count, seed=seed), "y": labels}
        scipy.io.savemat(root / f"{split}_32x32.mat", variables, do_compression=compressed)


def stl10(root):
    folder = root / "stl10_binary"
    for seed, split in enumerate(["train", "test", "unlabeled"]):
        write(folder / f"{split}_X.bin", noise(3 + seed, 3, 96, 96).tobytes())
        if split != "unlabeled":
            write(folder / f"{split}_y.bin", bytes([1, 10, 4, 7][: 3 + seed]))
    write(folder / "class_names.txt", "".join(f"class {i}\n" for i in range(10)))


def files(folder, names, **size):
    for seed, name in enumerate(names):
        write(folder / name, encode(picture(seed=seed + len(folder.name), **size)))


def shard(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def places365(root, size="256"):
    classes = ["/a/airfield", "/a/apartment_building/outdoor", "/b/bar"]
    write(root / "categories_places365.txt", "\n".join(f"{c} {i}" for i, c in enumerate(classes)))
    train = {f"{classes[i % 3]}/{i:08}.jpg": i % 3 for i in range(5)}
    val = {f"Places365_val_{i:08}.jpg": 2 - i for i in range(3)}
    test = {f"Places365_test_{i:08}.jpg": "" for i in range(2)}
    for name, folder, labels in [
        ("train_standard", f"data_{size}_standard", train),
        ("val", f"val_{size}", val),
        ("test", f"test_{size}", test),
    ]:
        write(root / f"places365_{name}.txt", "".join(f"{f} {n}\n" for f, n in labels.items()))
        files(root / folder, [file.lstrip("/") for file in labels])


def celeba(root, count=9, landmarks=None, **size):
    folder = root / "celeba"
    names = [f"{i + 1:06}.jpg" for i in range(count)]
    files(folder / "img_align_celeba", names, **size)

    def table(name, rows, header=None):
        lines = [str(count), " ".join(header) + " "] if header else []
        lines += [f + "".join(f" {v:3}" for v in row) for f, row in zip(names, rows, strict=True)]
        write(folder / name, "".join(line + "\r\n" for line in lines))

    table("list_eval_partition.txt", [[i % 3] for i in range(count)])
    table("identity_CelebA.txt", noise(count, 1) % 20 + 1)
    table("list_attr_celeba.txt", noise(count, 40).astype(int) % 2 * 2 - 1, ATTRIBUTES)
    table("list_bbox_celeba.txt", noise(count, 4), ["image_id", "x_1", "y_1", "width", "height"])
    points = noise(count, 10) % 30 if landmarks is None else [landmarks] * count
    table("list_landmarks_align_celeba.txt", points, [f"point_{i}" for i in range(10)])
    return folder


def coco(root, split="train2017", boxes=None, **size):
    """`boxes` are x, y, width and height, and go to the first image in the order of ids."""
    ids = [42, 9, 320612, 25]
    files(root / split, [f"{i:012}.jpg" for i in ids], **size)
    placed = [(9, box) for box in boxes or [[1.5, 2.25, 10, 12], [20, 3, 20, 27]]]
    placed += [(320612, [0, 0, 5.5, 4]), (42, [7, 8, 9, 10])]
    annotations = [
        {
            "segmentation": {"counts": [1, 2], "size": [3, 4]} if i % 2 else [[1, 2.5, 3, 4, 5, 6]],
            "iscrowd": i % 2,
            "image_id": image,
            "bbox": box,
            "category_id": [90, 1, 13][i % 3],
            "id": 900100000000 + i,
            "attributes": {"id": 5, "bbox": [1], "image_id": 25},
        }
        for i, (image, box) in enumerate(placed)
    ]
    content = {
        "info": {"id": 1, "images": [{"id": 2}]},
        "licenses": [{"id": 1, "name": "a licence"}],
        "images": [{"license": 1, "file_name": f"{i:012}.jpg", "id": i} for i in ids],
        "annotations": annotations,
        "categories": [{"id": i, "name": f'thing "{i}" é'} for i in (13, 90, 1)],
    }
    return write(root / "annotations" / f"instances_{split}.json", json.dumps(content))


def voc(root, base="VOCdevkit/VOC2012"):
    folder = root / base
    ids = ["000005", "2008_000008", "000012"]
    files(folder / "JPEGImages", [f"{i}.jpg" for i in ids])

    def thing(name, left, more=""):
        box = f"<ymax>28</ymax><xmin>{left}</xmin><ymin> 2 </ymin><xmax>37</xmax>"
        return f"{more}<name>{name}</name><bndbox>{box}</bndbox>"

    person = thing("person", 3, f"<part>{thing('hand', 20)}</part><difficult>1</difficult>")
    contents = [[person, thing("tvmonitor", 10.5)], [], [thing("aeroplane", 1)]]
    for name, objects in zip(ids, contents, strict=True):
        body = "".join(f"\n\t<object>{each}</object>" for each in objects)
        write(folder / "Annotations" / f"{name}.xml", f"<annotation><size/>{body}</annotation>")
    for split, chosen in {"train": ids[:2], "val": ids[2:], "trainval": ids}.items():
        write(folder / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{i}\n" for i in chosen))
    return folder
