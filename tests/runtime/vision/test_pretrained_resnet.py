"""tandem-images from pretrained weights, against torchvision and transformers."""

import json

import numpy as np
import pytest
import sets
import torch
from conftest import read_checkpoint, read_metrics
from PIL import Image
from safetensors.torch import load_file, save_file

torchvision = pytest.importorskip("torchvision")
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet  # noqa: E402

SIDE = 40
MEAN, STD = [0.3, 0.5, 0.6], [0.2, 0.3, 0.4]
TIMM = {
    "architecture": "resnet18",
    "pretrained_cfg": {"input_size": [3, SIDE, SIDE], "crop_pct": 0.95, "mean": MEAN, "std": STD},
}
BACKBONE = ["--freeze", "conv1", "--freeze", "bn1", "--freeze", "layer*"]


def as_if_trained(model, seed=0):
    torch.manual_seed(seed)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for tensor in (norm.weight.data, norm.running_var):
                tensor.uniform_(0.5, 1)
            for tensor in (norm.bias.data, norm.running_mean):
                tensor.normal_(0, 0.1)
    return model.eval()


def small_resnet(block=BasicBlock, seed=0, **settings):
    """Its last two stages, which hold most weights, are left out."""
    torch.manual_seed(seed)
    model = ResNet(block, [2, 1, 1, 1], **settings)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128 * block.expansion, 7)
    return as_if_trained(model, seed)


def save(folder, tensors, **files):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(dict(tensors), folder / "model.safetensors")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "base", small_resnet().state_dict(), config=TIMM)


def pictures(root, size=SIDE):
    for i in range(6):
        content = sets.encode(sets.picture(size, size, seed=i), "WEBP", lossless=True)
        sets.write(root / "abc"[i % 3] / f"{i}.webp", content)
    return ["--data", root, "--val-data", root, "--global-batch", 6]


@pytest.fixture
def images(job):
    def images(ranks, *flags, status=0, **options):
        outcome = job(ranks, "tandem-images", "--device", "cpu", *flags, **options)
        assert outcome.status == status, outcome.err
        return outcome.err

    return images


@pytest.fixture
def assert_features(job, tmp_path):
    def assert_features(name, side, reference):
        inputs = torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0))
        inputs.numpy().tofile(tmp_path / "images")
        outcome = job(2, "resnet-job", name, tmp_path / "images", tmp_path / "features")
        assert outcome.status == 0, outcome.err
        theirs = reference(inputs).detach().numpy().ravel()
        assert theirs.std() > 0.01
        ours = np.fromfile(tmp_path / "features", np.float32)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)

    return assert_features


def headless(model):
    model.fc = torch.nn.Identity()
    return model.eval()


def test_a_file_of_torchvisions_gives_its_features(assert_features, tmp_path):
    model = small_resnet(Bottleneck)
    save_file({f"module.{k}": v for k, v in model.state_dict().items()}, tmp_path / "a.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "of another model"}')
    assert_features(tmp_path / "a.safetensors", 224, headless(model))


@pytest.mark.parametrize("kind", ["bottleneck", pytest.param("basic", marks=pytest.mark.full)])
def test_a_folder_of_transformers_gives_its_features(assert_features, tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    widths = [width * (4 if kind == "bottleneck" else 1) for width in (6, 12, 24)]
    config = transformers.ResNetConfig(
        embedding_size=6, hidden_sizes=widths, depths=[1, 11, 2], layer_type=kind
    )
    torch.manual_seed(0)
    whole = as_if_trained(transformers.ResNetForImageClassification(config))
    (whole if kind == "bottleneck" else whole.resnet).save_pretrained(tmp_path / "model")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 37})
    processor.save_pretrained(tmp_path / "model")
    assert_features(tmp_path / "model", 37, lambda x: whole.resnet(x).pooler_output)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"]
)
def test_a_real_model_gives_its_features_by_name(assert_features, name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    if name.startswith("timm/"):
        model = torchvision.models.get_model(name[5:13])
        model.load_state_dict(load_file(f"{folder}/model.safetensors"))
        assert_features(name, 224, headless(model))
    else:
        model = pytest.importorskip("transformers").ResNetModel.from_pretrained(folder)
        assert_features(name, 224, lambda x: model(x).pooler_output)


def loss_of(model, root, labels=None):
    steps = torchvision.transforms
    prepare = steps.Compose([steps.ToTensor(), steps.Normalize(MEAN, STD)])
    folder = torchvision.datasets.ImageFolder(root, prepare)
    inputs, by_folder = torch.utils.data.default_collate(list(folder))
    labels = by_folder if labels is None else labels
    return torch.nn.functional.cross_entropy(model(inputs), labels).item()


def test_a_frozen_backbone_stays_as_it_is_and_its_export_keeps_its_head(images, base, tmp_path):
    data, out, export = pictures(tmp_path / "data"), tmp_path / "out", tmp_path / "export"
    flags = [*data, "--model", base, *BACKBONE, "--no-augment", "--out", out, "--lr", 0.01]
    flags += ["--schedule", "constant", "--warmup", 0, "--eval-every", 1]
    images(2, *flags, "--steps", 2)
    images(1, *flags, "--steps", 4, "--export", export, "--recompute", "all")
    lines = read_metrics(out)
    # Frozen statistics make a step's loss that of the validation before it, across the resume too.
    assert [line["loss"] for line in lines[1:]] == pytest.approx(
        [line["val_loss"] for line in lines[:-1]], rel=1e-4
    )
    assert lines[-1]["val_loss"] < lines[0]["loss"]
    _, saved = read_checkpoint(out / "checkpoints/step-00000004")
    assert any("fc.weight" in name for name in saved)
    assert not any("conv" in name for name in saved)

    before, after = load_file(base / "model.safetensors"), load_file(export / "model.safetensors")
    assert {name for name in before if not before[name].equal(after[name])} == {
        "fc.weight",
        "fc.bias",
    }
    model = small_resnet()
    model.fc = torch.nn.Linear(128, 3)
    model.load_state_dict(after)
    assert lines[-1]["val_loss"] == pytest.approx(loss_of(model, tmp_path / "data"), abs=1e-4)

    images(1, *data, "--model", export, "--eval-only", "--out", tmp_path / "again")
    again = read_metrics(tmp_path / "again")[-1]
    assert again["val_loss"] == pytest.approx(lines[-1]["val_loss"], abs=1e-4)
    error = images(1, *data, "--model", export, "--export", export, status=1)
    assert "which the run reads" in error


def test_a_run_resumes_from_its_own_base_only_wherever_that_lies(images, base, tmp_path):
    out, export = tmp_path / "out", tmp_path / "export"
    flags = [*pictures(tmp_path / "data", size=150), "--out", out, "--freeze", "^conv1"]
    flags += ["--schedule", "constant", "--warmup", 0, "--keep-best", "--eval-every", 1]
    images(2, *flags, "--model", base, "--steps", 1)
    other = save(tmp_path / "other", small_resnet(seed=1).state_dict(), config=TIMM)
    assert "from the weights" in images(1, *flags, "--model", other, status=1)

    cached = tmp_path / "hub/models--some--one"
    sets.write(cached / "refs/main", "a" * 40)
    (cached / "snapshots").mkdir()
    moved = base.rename(cached / "snapshots" / ("a" * 40))
    flags += ["--model", "some/one", "--steps", 2, "--export", export]
    images(1, *flags, environment={"HF_HUB_CACHE": str(cached.parent)})
    assert [line["lr"] for line in read_metrics(out)] == [3e-4, 3e-4]
    task = json.loads((export / "classifier.json").read_text())
    assert [task[key] for key in ("resize", "crop", "mean", "std")] == [42, SIDE, MEAN, STD]
    before, after = load_file(moved / "model.safetensors"), load_file(export / "model.safetensors")
    assert [name for name in before if before[name].equal(after[name])] == ["conv1.weight"]
    assert (before["layer2.0.conv1.weight"] - after["layer2.0.conv1.weight"]).abs().max() < 2e-3


def test_grey_images_get_the_three_channels_of_the_model(images, base, tmp_path):
    (tmp_path / "data").mkdir()
    sets.mnist(tmp_path / "data")
    out, export = tmp_path / "out", tmp_path / "export"
    flags = ["--data", tmp_path / "data", "--model", base, "--image-size", 28, "--steps", 1]
    images(1, *flags, "--global-batch", 4, "--out", out, "--export", export)
    task = json.loads((export / "classifier.json").read_text())
    model = small_resnet()
    model.fc = torch.nn.Linear(128, len(task["classes"]))
    model.load_state_dict(load_file(export / "model.safetensors"))
    for i, pixels in enumerate(sets.noise(8, 28, 28, seed=1)):
        sets.write(tmp_path / f"grey/0/{i}.png", sets.encode(Image.fromarray(pixels), "PNG"))
    labels = torch.tensor(sets.noise(8, seed=1) % 10).long()
    loss = loss_of(model, tmp_path / "grey", labels)
    assert read_metrics(out)[-1]["val_loss"] == pytest.approx(loss, abs=1e-4)


def changed(changes):
    tensors = small_resnet().state_dict() | changes
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def case(words, tensors=lambda: changed({}), is_quick=False, **files):
    return pytest.param(words, tensors, files, id=words, marks=() if is_quick else pytest.mark.full)


@pytest.mark.parametrize(
    ("words", "tensors", "files"),
    [
        case(
            "a ResNeXt",
            lambda: small_resnet(Bottleneck, groups=32, width_per_group=4).state_dict(),
            is_quick=True,
        ),
        case("a Wide ResNet", lambda: small_resnet(Bottleneck, width_per_group=128).state_dict()),
        case("a ResNet-C, -D or -T", lambda: changed({"conv1.0.weight": torch.ones(1)})),
        case("SE- or ECA-ResNet", lambda: changed({"layer1.0.se.fc1.bias": torch.ones(1)})),
        case("its stride", lambda: changed({"conv1.weight": torch.ones(64, 3, 3, 3)})),
        case("no convolution 'conv1.weight'", lambda: {"weight": torch.ones(1)}),
        case("'attention.bias' that the", lambda: changed({"attention.bias": torch.ones(1)})),
        case("no tensor 'bn1.running_var'", lambda: changed({"bn1.running_var": None}), True),
        case("images of 1 channel", lambda: changed({"conv1.weight": torch.ones(64, 1, 7, 7)})),
        case('is "resnetblur50"', is_quick=True, config={"architecture": "resnetblur50"}),
        case("output_stride", config=TIMM | {"model_args": {"output_stride": 8}}),
        case("downsample_in_bottleneck is true", config={"downsample_in_bottleneck": True}),
        case('model_type is "vit"', config={"model_type": "vit"}),
        case("image_std is [1,2]", preprocessor_config={"size": 32, "image_std": [1, 2]}),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(
    images, tmp_path, words, tensors, files
):
    model = save(tmp_path / "model", tensors(), **files)
    assert words in images(1, *pictures(tmp_path / "data"), "--model", model, status=1)


@pytest.mark.full
def test_the_default_learning_rate_follows_the_size_of_the_weights(images, tmp_path):
    tensors = {k: (v * 4).half() if v.ndim == 4 else v for k, v in changed({}).items()}
    flags = ["--model", save(tmp_path / "model", tensors, config=TIMM), "--out", tmp_path / "out"]
    flags += ["--steps", 1, "--schedule", "constant", "--warmup", 0]
    images(1, *pictures(tmp_path / "data"), *flags)
    assert read_metrics(tmp_path / "out")[0]["lr"] == 1.2e-3


@pytest.mark.full
def test_mistaken_names_are_refused_with_a_remedy(images, tmp_path):
    data, environment = pictures(tmp_path / "data"), {"HF_HUB_CACHE": str(tmp_path)}
    for flags, words in [
        (["--model", "some/one"], "launch/download"),
        (["--model", sets.write(tmp_path / "resnet18.pth", "PK")], "save_file"),
        (["--freeze", "layer9"], "layer9"),
    ]:
        assert words in images(1, *data, *flags, status=1, environment=environment)
