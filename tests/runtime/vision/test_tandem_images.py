"""tandem-images, end to end."""

import json
import uuid
from pathlib import Path

import numpy as np
import pytest
import sets
import torch
from PIL import Image
from safetensors.torch import load_file

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def run(job, tmp_path):
    """Runs tandem-images, which must succeed, and returns its metrics."""

    def run(ranks, *flags, out=None, deadline=300):
        out = out or tmp_path / f"run {uuid.uuid4()}"
        flags = ["--device", "cpu", "--out", out, *flags]
        outcome = job(ranks, "tandem-images", *flags, deadline=deadline)
        assert outcome.status == 0, outcome.err
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    return run


@pytest.fixture
def refusal(job):
    """Runs tandem-images, which must fail, and returns what it said."""

    def refusal(*flags):
        outcome = job(1, "tandem-images", "--device", "cpu", "--steps", 1, *flags)
        assert outcome.status == 1, outcome.out
        return outcome.err

    return refusal


def colours(root, count, size=16):
    """Reddish, greenish and bluish images in turns."""
    for i in range(count):
        pixels = sets.noise(size, size + i % 2, 3, seed=i) // 2
        pixels[..., i % 3] += 120
        sets.write(root / "rgb"[i % 3] / f"{i}.jpg", sets.encode(Image.fromarray(pixels)))
    return root


def test_each_validation_image_counts_once_on_any_number_of_ranks(run, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    colours(data / "train", 30)
    colours(data / "val", 10)
    for wrong in ("r/0.jpg", "r/3.jpg", "g/1.jpg"):
        (data / "val" / wrong).rename(data / "val/b" / Path(wrong).name)
    trained = run(2, "--data", data, "--epochs", 16, "--global-batch", 12, out=out)
    assert len(trained) == 40
    assert (trained[-1]["val_accuracy"], trained[-1]["val_samples"]) == (0.7, 10)
    for ranks in (1, 3, 4):
        again = run(ranks, "--data", data, "--eval-only", "--global-batch", 3 * ranks, out=out)[-1]
        assert (again["val_accuracy"], again["val_samples"]) == (0.7, 10)
        assert again["val_loss"] == pytest.approx(trained[-1]["val_loss"], rel=1e-5)


def test_a_resumed_run_equals_an_unbroken_one(run, tmp_path):
    flags = ["--data", colours(tmp_path / "data", 22), "--global-batch", 8, "--eval-every", 2]
    flags += ["--schedule", "constant", "--warmup", 0]
    whole = run(2, *flags, "--steps", 8)
    run(2, *flags, "--steps", 4, out=tmp_path / "out")
    parts = run(2, *flags, "--steps", 8, "--workers", 0, "--recompute", "all", out=tmp_path / "out")
    for key in ("loss", "val_loss"):
        assert [line.get(key) for line in parts] == [line.get(key) for line in whole]
    assert whole[-1]["val_samples"] == 1


@pytest.mark.parametrize("name", ["resnet18", pytest.param("resnet50", marks=pytest.mark.full)])
def test_torchvision_gets_the_same_loss_from_the_exported_weights(run, tmp_path, name):
    torchvision = pytest.importorskip("torchvision")
    from torchvision import transforms

    data, export = colours(tmp_path / "data", 6, size=150), tmp_path / "export"
    flags = ["--data", data, "--val-data", data, "--model", name, "--image-size", 70]
    last = run(2, *flags, "--steps", 2, "--global-batch", 4, "--no-save", "--export", export)[-1]
    task = json.loads((export / "classifier.json").read_text())
    model = torchvision.models.get_model(task["model"], num_classes=len(task["classes"])).eval()
    model.load_state_dict(load_file(export / "model.safetensors"))
    steps = [transforms.Resize(task["resize"]), transforms.CenterCrop(task["crop"])]
    steps += [transforms.ToTensor(), transforms.Normalize(task["mean"], task["std"])]
    folder = torchvision.datasets.ImageFolder(data, transforms.Compose(steps))
    images, labels = torch.utils.data.default_collate(list(folder))
    loss = torch.nn.functional.cross_entropy(model(images), labels).item()
    assert last["val_loss"] == pytest.approx(loss, rel=0.01)
    assert task["classes"] == folder.classes


@pytest.mark.parametrize(
    ("write", "flags", "count"),
    [
        (sets.mnist, ["--dtype", "bf16"], 8),
        (lambda root: sets.cifar(root, 100), ["--label", "coarse"], 3),
        pytest.param(sets.svhn, ["--model", "resnet20"], 11, marks=pytest.mark.full),
        pytest.param(sets.stl10, ["--model", "resnet8"], 4, marks=pytest.mark.full),
        pytest.param(sets.places365, ["--no-augment"], 3, marks=pytest.mark.full),
        (sets.celeba, ["--label", "Smiling"], 3),
        (sets.mnist, ["--split", "test"], 1),
    ],
    ids=["MNIST", "CIFAR-100", "SVHN", "STL-10", "Places365", "CelebA", "not its own"],
)
def test_it_trains_on_a_set_and_finds_its_validation_split(run, tmp_path, write, flags, count):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data")
    last = run(1, "--data", tmp_path / "data", "--steps", 1, "--global-batch", 4, *flags)[-1]
    assert last["val_samples"] == count
    assert np.isfinite([last["loss"], last["val_loss"]]).all()


def test_a_bad_file_on_one_rank_stops_the_job_unless_it_may_be_skipped(job, run, tmp_path):
    data = colours(tmp_path / "data", 12)
    sets.write(data / "g/4.jpg", (data / "g/4.jpg").read_bytes()[:-20])
    flags = ["--data", data, "--val-data", data, "--epochs", 2, "--global-batch", 4]
    outcome = job(2, "tandem-images", "--device", "cpu", *flags, deadline=60)
    assert outcome.status == 1
    assert "g/4.jpg': bad JPEG: it is cut off" in outcome.err
    lines = run(2, *flags, "--max-bad-samples", 1)
    assert (len(lines), lines[-1]["val_samples"]) == (6, 11)


def test_data_that_does_not_fit_is_refused(job, tmp_path):
    sets.voc(tmp_path / "voc")
    sets.files(tmp_path / "other", ["g/1.jpg", "r/1.jpg"])
    data = colours(tmp_path / "data", 3)
    for flags, words in [
        (["--data", tmp_path / "voc"], "Pascal VOC data has no class"),
        (
            ["--data", data, "--val-data", tmp_path / "other"],
            "label 0 is 'g' in validation but 'b'",
        ),
        (["--data", data, "--epochs", 1, "--steps", 1], "--epochs or --steps, not both"),
        (["--data", tmp_path / "never opened", "--dtype", "fp8"], "use --dtype bf16"),
    ]:
        outcome = job(1, "tandem-images", "--device", "cpu", *flags)
        assert outcome.status == 1
        assert words in outcome.err


def shards(root, labels):
    image = sets.encode(sets.picture(16, 16))
    for number in range(2):
        members = {}
        for i, label in enumerate(labels):
            members |= {f"{i}.cls": b"%d" % label, f"{i}.jpg": image}
        sets.shard(root / f"{number}.tar", members)
    return root


def test_one_class_is_refused(refusal, tmp_path):
    sets.files(tmp_path / "flat", ["images/1.jpg", "images/2.jpg", ".ipynb_checkpoints/1.jpg"])
    assert "the one class 'images'" in refusal("--data", tmp_path / "flat")
    assert "the one class '3'" in refusal("--data", shards(tmp_path / "shards", [3, 3]))


def test_a_format_that_is_not_decoded_is_refused_at_the_start(refusal, run, tmp_path):
    data = colours(tmp_path / "data", 6)
    sets.write(data / "b/converted.bmp", sets.encode(sets.picture(16, 16)))
    sets.write(data / "g/web.webp", sets.encode(sets.picture(16, 16), "WEBP"))
    sets.write(data / "r/scan.bmp", sets.encode(sets.picture(16, 16), "BMP"))
    flags = ["--data", data, "--global-batch", 1, "--no-shuffle", "--val-fraction", 0]
    assert "r/scan.bmp' is not a JPEG, PNG or WebP" in refusal(*flags)
    assert len(run(1, *flags, "--steps", 1, "--max-bad-samples", 1)) == 1


@pytest.mark.parametrize(
    "case",
    [
        "a link",
        "a shard",
        pytest.param("a split's folder", marks=pytest.mark.full),
        pytest.param("a split of all", marks=pytest.mark.full),
    ],
)
def test_validating_on_training_images_is_refused(refusal, tmp_path, case):
    flags = ["--data", tmp_path]
    if case == "a link":
        (tmp_path / "val").symlink_to(colours(tmp_path / "train", 3))
    elif case == "a shard":
        flags += ["--val-data", shards(tmp_path, [0, 1]) / "1.tar"]
    elif case == "a split's folder":
        flags += ["--val-data", colours(tmp_path / "train", 3)]
    else:
        sets.celeba(tmp_path)
        flags += ["--split", "all", "--val-split", "valid"]
    assert "has files that are trained on too" in refusal(*flags)


def test_a_checkpoint_is_not_judged_on_other_classes_or_on_what_it_learnt(refusal, run, tmp_path):
    data, out = colours(tmp_path / "data", 12), tmp_path / "out"
    flags = ["--data", data, "--global-batch", 4]
    trained = run(1, *flags, "--steps", 1, "--val-fraction", 0.25, out=out)[-1]
    again = run(1, *flags, "--eval-only", "--val-fraction", 0.25, out=out)[-1]
    assert again["val_loss"] == pytest.approx(trained["val_loss"], rel=1e-5)
    assert "would now be set aside" in refusal(*flags, "--eval-only", "--out", out)
    (data / "b").rename(data / "sky")
    error = refusal(*flags, "--eval-only", "--out", out)
    assert 'label 0 is "b" in the checkpoint but "g" in --data' in error


@pytest.mark.parametrize("layout", ["val/CLASS", "val-N.tar", "val/N.tar"])
def test_held_out_images_alone_are_evaluated_but_not_trained_on(run, refusal, tmp_path, layout):
    data, out = tmp_path / "data", tmp_path / "out"
    named = colours(data / "val", 4) if layout == "val/CLASS" else shards(data / "val", [0, 1])
    if layout == "val-N.tar":
        for shard in list(named.iterdir()):
            shard.rename(data / f"val-{shard.name}")
        named.rmdir()
        named = data / "val-*.tar"
    assert "no split 'train'" in refusal("--data", data)
    flags = ["--global-batch", 4, "--steps", 1]
    trained = run(1, "--data", named, "--val-data", named, *flags, out=out)[-1]
    again = run(1, "--data", data, "--eval-only", *flags, out=out)[-1]
    assert again["val_samples"] == 4
    assert again["val_loss"] == pytest.approx(trained["val_loss"], rel=1e-5)


@pytest.mark.full
def test_celebas_identities_are_not_validated_on_other_people(run, tmp_path):
    sets.celeba(tmp_path / "data")
    last = run(1, "--data", tmp_path / "data", "--steps", 1, "--global-batch", 4)[-1]
    assert "val_accuracy" not in last


@pytest.mark.full
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_defaults_reach_90_percent_on_fashion_mnist(run):
    last = run(2, "--data", FASHION, deadline=3000)[-1]
    assert last["val_samples"] == 10000
    assert last["val_accuracy"] >= 0.9


@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_a_file_that_was_edited_in_place_is_refused_on_resuming(run, refusal, tmp_path, kind):
    data, out = tmp_path / "data", tmp_path / "out"
    file = colours(data, 6) / "r/0.jpg" if kind == "folder" else shards(data, [0, 1]) / "1.tar"
    flags = ["--data", data, "--global-batch", 2]
    run(1, *flags, "--steps", 1, out=out)
    file.write_bytes(file.read_bytes())
    assert f"'{file}' has another size or modification time" in refusal(*flags, "--out", out)


def test_a_split_that_lacks_a_shard_is_refused(refusal, tmp_path):
    shards(tmp_path / "val", [0, 1])
    (shards(tmp_path / "train", [0, 1]) / "1.tar").rename(tmp_path / "train/2.tar")
    assert "train/1.tar' is missing" in refusal("--data", tmp_path)
