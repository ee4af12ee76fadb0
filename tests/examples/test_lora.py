"""tandem-lm with --lora-rank and --freeze, against transformers with peft."""

import json
import shutil

import numpy as np
import pytest
from conftest import read_checkpoint, read_metrics, run_job
from safetensors.numpy import load_file
from tokenize_runs import tokenize, write_lines

torch = pytest.importorskip("torch", reason="TANDEM_TORCH names a libtorch without Python")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
small_tokenizer = pytest.importorskip("small_tokenizer")

VOCABULARY, LENGTH, BATCH, STEPS, LR, DECAY = 301, 12, 6, 5, 3e-3, 0.1
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": None,
}
LORA = ("--lora-rank", 3, "--lora-alpha", 5)
RATE = ("--lr", LR, "--schedule", "constant", "--warmup", 0, "--weight-decay", DECAY)


def save_base(folder, config, seed=1, dtype=torch.float32):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def load_adapter(folder, **options):
    """The base comes from the name in the folder. peft passes over tensors that it cannot place."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    stored = load_file(folder / "adapter_model.safetensors")
    assert loaded.keys() == stored.keys()
    assert all(np.array_equal(loaded[name], stored[name]) for name in stored)
    return model


def loss_on(model, windows):
    logits = model(input_ids=windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Tuning:
    """A base model and data in a folder."""

    program = ("tandem-lm", "--device", "cpu")

    def __init__(self, folder, config=None, **options):
        self.folder, self.base, self.out = folder, folder / "base é", folder / "run"
        self.config = config or transformers.AutoConfig.for_model("llama", **SIZES)
        save_base(self.base, self.config, **options)
        tokens = np.random.default_rng(0).zipf(1.3, STEPS * BATCH * LENGTH + 1) % 200 + 3
        tokens.astype("<u2").tofile(folder / "data.bin")
        self.windows = torch.from_numpy(tokens).unfold(0, LENGTH + 1, LENGTH)

    def run(self, ranks, *flags, status=0, model=None):
        outcome = run_job(
            ranks,
            *self.program,
            *("--model", model or self.base, "--seq-len", LENGTH),
            *("--data", self.folder / "data.bin", "--val-data", self.folder / "data.bin"),
            *("--global-batch", BATCH, "--no-shuffle", *flags),
        )
        assert outcome.status == status, outcome.err
        return outcome

    def refusal(self, *flags, **options):
        message = self.run(1, *flags, status=1, **options).err
        assert message.count("tandem error") == 1
        return message

    def follow(self, model):
        """Trains `model` likewise, and compares each step and the gradients' running means."""
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        groups = [
            {"params": [p for p in trained.values() if p.dim() >= 2], "weight_decay": DECAY},
            {"params": [p for p in trained.values() if p.dim() < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))
        lines = read_metrics(self.out)
        for line, batch in zip(lines, self.windows.split(BATCH), strict=True):
            loss = loss_on(model, batch)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
            expected = (loss.item(), norm.item())
            assert (line["loss"], line["grad_norm"]) == pytest.approx(expected, rel=0, abs=1e-4)
            optimizer.step()
            optimizer.zero_grad()

        _, saved = read_checkpoint(self.out / "checkpoints" / f"step-{STEPS:08}")
        names = {
            name.removeprefix("base_model.model.")
            .replace(".default.", ".")
            .replace("language_model.", ""): each
            for name, each in trained.items()
        }
        weights = {name for name in saved if name.startswith("model/weight/")}
        assert weights == {f"model/weight/{name}" for name in names}
        for name, parameter in names.items():
            ours = torch.tensor(saved[f"optimizer/exp_avg/model/{name}"])
            theirs = optimizer.state[parameter]["exp_avg"].flatten()
            assert (ours - theirs).norm() <= 1e-3 * theirs.norm(), name
        return lines


@pytest.fixture
def tuning(tmp_path):
    return Tuning(tmp_path)


def tune_like_peft(tuning, *flags):
    """On two ranks and then on three. Returns the adapter's settings."""
    start, adapter, merged = (tuning.folder / name for name in ("start", "adapter", "merged"))
    tuning.run(1, *flags, "--eval-only", "--export-adapter", start)
    flags += (*RATE, "--out", tuning.out)
    tuning.run(2, *flags, "--steps", 2, "--micro-batch", 2)
    last = ("--steps", STEPS, "--recompute", 2, "--export-adapter", adapter, "--export", merged)
    assert "resuming after step 2" in tuning.run(3, *flags, *last).out

    lines = tuning.follow(load_adapter(start, is_trainable=True))
    first = loss_on(load(tuning.base), tuning.windows[:BATCH]).item()
    assert lines[0]["loss"] == pytest.approx(first, rel=0, abs=1e-5)
    tuned = load_adapter(adapter)
    final = pytest.approx(lines[-1]["val_loss"], rel=0, abs=1e-5)
    assert loss_on(tuned, tuning.windows).item() == final
    assert loss_on(load(tuning.base), tuning.windows).item() != final

    theirs = tuned.merge_and_unload().state_dict()
    theirs = {name.replace("language_model.", ""): each for name, each in theirs.items()}
    for name, ours in load(merged).state_dict().items():
        torch.testing.assert_close(ours, theirs[name], rtol=0, atol=1e-6)
    return json.loads((adapter / "adapter_config.json").read_text())


def test_lora_follows_peft_resumes_on_other_ranks_and_is_exported_both_ways(tuning):
    settings = tune_like_peft(tuning, *LORA)
    assert (settings["r"], settings["lora_alpha"]) == (3, 5)
    assert settings["base_model_name_or_path"] == str(tuning.base)
    projections = ("q", "k", "v", "o", "gate", "up", "down")
    assert set(settings["target_modules"]) == {f"{name}_proj" for name in projections}
    assert not (tuning.folder / "adapter" / "config.json").exists()


@pytest.mark.full
def test_targets_may_be_some_layers_and_the_head(tmp_path):
    config = transformers.AutoConfig.for_model("qwen2", **SIZES)
    tuning = Tuning(tmp_path, config, dtype=torch.bfloat16)
    targets = ("--lora-targets", "v_proj, layers.1.mlp.up_proj", "--lora-targets", "lm_head")
    settings = tune_like_peft(tuning, "--lora-rank", 2, *targets)
    assert settings["lora_alpha"] == 4
    assert set(settings["target_modules"]) == {"v_proj", "model.layers.1.mlp.up_proj", "lm_head"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ["--plain-layers"]),
        ("llama", ["--accumulate-by", "layer"]),
        *((name, []) for name in ("qwen3", "gemma3_text", "smollm3", "olmo2", "granite", "phi3")),
    ],
)
def test_every_family_follows_peft(tmp_path, family, flags):
    config = transformers.AutoConfig.for_model(family, **SIZES, bos_token_id=1, eos_token_id=2)
    tune_like_peft(Tuning(tmp_path, config), *LORA, *flags)


@pytest.mark.full
def test_on_an_emulated_gpu_lora_follows_peft(tuning):
    tuning.program = ("tandem-lm-emulated", "--device", "cuda", "--dtype", "fp32")
    tune_like_peft(tuning, *LORA)


def test_training_in_bf16_does_not_round_the_base_of_a_merged_export(tuning):
    adapter, merged = tuning.folder / "adapter", tuning.folder / "merged"
    flags = (*LORA, *RATE, "--dtype", "bf16", "--steps", 3, "--out", tuning.out)
    tuning.run(2, *flags, "--export-adapter", adapter, "--export", merged)
    tuned = load_adapter(adapter)
    loss = loss_on(tuned, tuning.windows).item()
    assert read_metrics(tuning.out)[-1]["val_loss"] == pytest.approx(loss, rel=2e-3)
    theirs = tuned.merge_and_unload().state_dict()
    torch.testing.assert_close(load(merged).state_dict(), theirs, rtol=0, atol=1e-6)


@pytest.mark.full
def test_an_adapter_of_a_multimodal_base_goes_on_its_text_model(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 8}, vision_config=vision, mm_tokens_per_image=4
    )
    settings = tune_like_peft(Tuning(tmp_path, config), *LORA)
    assert all("language_model" in name for name in settings["target_modules"])


def test_frozen_parameters_stay_as_they_are_and_the_others_follow_transformers(tuning):
    flags = ("--freeze", "embed_tokens", "--freeze", "layers.[01].mlp", *RATE, "--out", tuning.out)
    tuning.run(3, *flags, "--steps", 2)
    tuning.run(2, *flags, "--steps", STEPS, "--export", tuning.folder / "tuned")
    model = load(tuning.base)
    for part in (model.model.embed_tokens, model.model.layers[0].mlp, model.model.layers[1].mlp):
        part.requires_grad_(False)
    tuning.follow(model)
    before, after = (
        load_file(each / "model.safetensors") for each in (tuning.base, tuning.folder / "tuned")
    )
    same = {name for name in before if np.array_equal(before[name], after[name])}
    assert same == {name for name, each in model.named_parameters() if not each.requires_grad}
    assert "--freeze was 'embed_tokens, layers.[01].mlp'" in tuning.refusal("--out", tuning.out)


def test_a_run_refuses_another_base_and_other_adapters(tuning):
    run = ("--steps", 1, "--out", tuning.out)
    tuning.run(1, *LORA, *run)
    assert read_metrics(tuning.out)[0]["lr"] == pytest.approx(2e-4 / 10)  # where the cosine ends
    assert "--lora-rank was '3' and is now ''" in tuning.refusal(*run)
    assert "--lora-alpha was '5' and is now '6'" in tuning.refusal("--lora-rank", 3, *run)

    other = tuning.folder / "other"
    save_base(other, tuning.config, seed=2)
    assert "another base" in tuning.refusal(*LORA, *run, "--allow-changes", model=other)
    moved = shutil.move(tuning.base, tuning.folder / "moved")
    assert "resuming after step 1" in tuning.run(2, *LORA, *run, "--steps", 2, model=moved).out


def test_an_adapter_replaces_no_input_and_a_diverged_one_no_earlier_export(tuning):
    adapter = tuning.folder / "adapter"
    flags = (*LORA, *RATE, "--out", tuning.out, "--export-adapter", adapter)
    tuning.run(1, *flags, "--steps", 2)
    before = (adapter / "adapter_model.safetensors").read_bytes()
    message = tuning.run(1, *flags, "--steps", 3, "--lr", 2, status=1).err
    assert f"are in '{adapter}.diverged'" in message
    assert (adapter / "adapter_model.safetensors").read_bytes() == before

    assert "a whole model's" in tuning.refusal(*LORA, "--export-adapter", tuning.base)
    assert "holds an adapter" in tuning.refusal(*LORA, "--export", adapter)
    assert "is an adapter, not a whole model" in tuning.refusal(model=adapter)
    (adapter / ".tandem-export").unlink()
    assert "would be lost" in tuning.refusal(*LORA, "--export-adapter", adapter)


def test_an_adapter_names_a_pinned_revision_as_peft_does(tuning, monkeypatch):
    cache, adapter, commit = tuning.folder / "hub", tuning.folder / "adapter", "1a" * 20
    snapshots = cache / "models--some--base" / "snapshots"
    snapshots.mkdir(parents=True)
    tuning.base.rename(snapshots / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    tuning.run(1, *LORA, "--steps", 1, "--export-adapter", adapter, model=f"some/base@{commit}")
    settings = peft.PeftConfig.from_pretrained(adapter)
    assert (settings.base_model_name_or_path, settings.revision) == ("some/base", commit)


def test_what_cannot_work_is_refused_before_the_first_step(tuning):
    place = tuning.folder / "place"
    for flags, words in [
        (["--freeze", "mpl"], "'mpl'"),
        (["--freeze", "*"], "nothing to train"),
        ([*LORA, "--lora-targets", "q_proj,wq"], "'wq'"),
        ([*LORA, "--export", place, "--export-adapter", place], "give each its own"),
    ]:
        assert words in tuning.refusal(*flags)
    assert "use --export" in tuning.refusal(*LORA, "--export-adapter", place, model="30m")


def test_an_adapter_comes_with_what_generation_needs_to_stop(tmp_path):
    config = transformers.AutoConfig.for_model("llama", **SIZES, eos_token_id=300)
    base, adapter = tmp_path / "model", tmp_path / "adapter"
    save_base(base, config)
    small_tokenizer.make_tokenizer(base)
    questions = [[{"role": "user", "content": word}] for word in small_tokenizer.WORDS.split()]
    answer = [{"role": "assistant", "content": "the fox"}]
    records = [{"messages": question + answer} for question in questions[1:]]
    chats = tokenize(tmp_path, "--chat", write_lines(tmp_path / "chats.jsonl", records))
    outcome = run_job(
        2,
        "tandem-lm",
        *("--device", "cpu", "--model", base, "--data", chats, "--val-fraction", 0),
        *("--lora-rank", 8, "--lora-targets", "*_proj,lm_head", "--lr", 0.01, "--epochs", 15),
        *("--global-batch", 6, "--export-adapter", adapter, "--out", tmp_path / "run"),
    )
    assert outcome.status == 0, outcome.err
    assert "GenerationConfig.from_pretrained" in outcome.err
    lines = read_metrics(tmp_path / "run")
    assert len(lines) == -(-15 * len(records) // 6)
    assert all(0 <= line["padding"] < 0.05 for line in lines)

    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    prompt = tokenizer.apply_chat_template(
        questions[0], add_generation_prompt=True, return_tensors="pt"
    )
    settings = transformers.GenerationConfig.from_pretrained(adapter, max_new_tokens=20)
    tokens = load_adapter(adapter).generate(**prompt, generation_config=settings)
    assert tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]) == "the fox<end>"
