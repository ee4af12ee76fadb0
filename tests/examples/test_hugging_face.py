"""tandem-lm against transformers' models and torch.optim.AdamW, and models in and out."""

import json

import numpy as np
import pytest
from conftest import BIN, run_alone
from safetensors.numpy import load_file, save_file
from tokenize_runs import tokenize, write_lines

torch = pytest.importorskip("torch", reason="TANDEM_TORCH names a libtorch without Python")
transformers = pytest.importorskip("transformers")
small_tokenizer = pytest.importorskip("small_tokenizer")

VOCABULARY, LENGTH, BATCH, STEPS, LR, DECAY, CLIP = 301, 24, 6, 10, 3e-3, 0.1, 1.0
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True, "head_dim": 16, "rope_parameters": LLAMA3_ROPE},
    "biased": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3},
}


def reference(model, windows, validation):
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": DECAY},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), eps=1e-8)

    def loss_of(batch):
        logits = model(batch[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    losses, norms = [], []
    for step in range(STEPS):
        loss = loss_of(windows[torch.arange(step * BATCH, (step + 1) * BATCH) % len(windows)])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, loss_of(validation).item()


def write_tokens(path, samples):
    tokens = np.random.default_rng(samples).zipf(1.3, samples * LENGTH + 5) % VOCABULARY
    tokens.astype("<u2").tofile(path)
    return torch.from_numpy(tokens).unfold(0, LENGTH + 1, LENGTH)


@pytest.mark.parametrize(
    ("variant", "rank_counts"), [("plain", [1, 2, 3]), ("tied", [1, 2, 3]), ("biased", [2])]
)
def test_loss_and_norm_match_over_ten_steps(tmp_path, train, variant, rank_counts):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=48,
        intermediate_size=100,
        num_hidden_layers=5,
        num_attention_heads=6,
        num_key_value_heads=2,
        initializer_range=0.1,
        **VARIANTS[variant],
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(
        tmp_path / "model", max_shard_size="100KB" if variant == "biased" else "1GB"
    )
    # An epoch ends in the middle of a step, and the validation set fills no last batch.
    windows = write_tokens(tmp_path / "train.bin", 27)
    losses, norms, val_loss = reference(model, windows, write_tokens(tmp_path / "val.bin", 7))

    for ranks in rank_counts:
        lines = train(
            ranks,
            *("--model", tmp_path / "model", "--data", tmp_path / "train.bin", "--no-shuffle"),
            *("--val-data", tmp_path / "val.bin", "--seq-len", LENGTH, "--steps", STEPS),
            *("--global-batch", BATCH, "--micro-batch", 2, "--lr", LR, "--schedule", "constant"),
            *("--warmup", 0, "--weight-decay", DECAY, "--clip", CLIP),
        )
        assert [line["loss"] for line in lines] == pytest.approx(losses, rel=0, abs=1e-4)
        assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=0, abs=1e-4)
        assert lines[-1]["val_loss"] == pytest.approx(val_loss, rel=0, abs=1e-4)


def tiny_model(family, **settings):
    torch.manual_seed(1)
    sizes = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 5}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, **sizes, **heads, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # biases and norms too
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def load(folder, **options):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(problems.values())
    return model


def loss_on(model, windows):
    return model(windows, labels=windows).loss.item()


def use_old_spelling(path):
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    path.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "settings", "dtype", "old", "ranks"),
    [
        ("llama", VARIANTS["tied"], torch.float32, True, 3),
        ("llama", VARIANTS["biased"], torch.float16, False, 1),
        ("mistral", {"sliding_window": 7, "head_dim": 10}, torch.bfloat16, False, 2),
        ("mistral", {"sliding_window": None}, torch.float32, True, 1),
        ("qwen2", {"tie_word_embeddings": True}, torch.bfloat16, True, 3),
        ("qwen2", {}, torch.float16, False, 2),
    ],
)
def test_a_model_goes_in_is_trained_and_comes_out(
    tmp_path, job, family, settings, dtype, old, ranks
):
    source = tmp_path / "model"
    tiny_model(family, **settings).to(dtype).save_pretrained(source, max_shard_size="60KB")
    if old:
        use_old_spelling(source / "config.json")
    model = load(source, dtype=torch.float32)
    windows = write_tokens(tmp_path / "data.bin", 7)

    def run(*flags):
        data = (
            "--data",
            tmp_path / "data.bin",
            "--val-data",
            tmp_path / "data.bin",
            "--seq-len",
            LENGTH,
        )
        outcome = job(
            ranks,
            "tandem-lm",
            "--device",
            "cpu",
            "--model",
            source,
            *data,
            "--global-batch",
            6,
            *flags,
        )
        assert (outcome.status, outcome.err) == (0, "")
        return outcome.out

    line = json.loads(run("--eval-only", "--export", tmp_path / "same"))
    assert line == {"step": 0, "val_loss": pytest.approx(loss_on(model, windows), abs=1e-5)}
    assert torch.equal(load(tmp_path / "same")(windows).logits, model(windows).logits)

    run("--steps", 3, "--lr", LR, "--out", tmp_path / "run", "--export", tmp_path / "tuned")
    tuned = load(tmp_path / "tuned")
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["val_loss"] == pytest.approx(loss_on(tuned, windows), abs=1e-5)
    assert last["val_loss"] < line["val_loss"] - 0.1
    assert (
        tuned.lm_head.weight is tuned.model.embed_tokens.weight
    ) == tuned.config.tie_word_embeddings

    flags = ("checkpoint", "export", tmp_path / "run", tmp_path / "half", "--dtype", "bf16")
    assert run_alone(BIN / "tandem", *flags).status == 0
    for name, tensor in load(tmp_path / "half").state_dict().items():
        assert torch.equal(tensor, tuned.state_dict()[name].bfloat16())


def test_a_model_of_bytes_gets_a_tokenizer_and_goes_on_reading_text(tmp_path, job):
    text = "Ça va?\t\x01 Bytes, all of them: \u00ad\u4e16\U0001f600\n" * 6
    (tmp_path / "text").write_text(text)
    data = ("--device", "cpu", "--data", tmp_path / "text", "--seq-len", 16, "--val-fraction", 0)
    assert job(2, "tandem-lm", *data, "--steps", 2, "--export", tmp_path / "model").status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = tokenizer(text).input_ids
    assert (bytes(ids), tokenizer.decode(ids)) == (text.encode(), text)
    outcome = job(1, "tandem-lm", *data, "--model", tmp_path / "model", "--eval-only")
    expected = loss_on(load(tmp_path / "model"), torch.tensor(ids).unfold(0, 17, 16))
    assert json.loads(outcome.out)["val_loss"] == pytest.approx(expected, abs=1e-5)


def test_what_does_not_fit_is_named(tmp_path, job):
    source = tmp_path / "model"
    tiny_model("llama").save_pretrained(source)
    write_tokens(tmp_path / "data.bin", 7)
    weights = load_file(source / "model.safetensors")

    def message(*flags):
        outcome = job(2, "tandem-lm", "--device", "cpu", "--model", source, "--seq-len", 8, *flags)
        assert (outcome.status, len(outcome.err.splitlines())) == (1, 1)
        return outcome.err

    assert "launch/tokenize" in message()
    assert "would be lost" in message("--data", tmp_path / "data.bin", "--export", source)
    norm = weights.pop("model.norm.weight")
    for more, words in [
        ({}, "no tensor 'model.norm.weight'"),
        ({"model.norm.weight": norm, "score.weight": norm}, "'score.weight' that the model lacks"),
        (
            {"model.norm.weight": norm[:5]},
            "has shape [5], but the model's is [48]; "
            f"check that the sizes in '{source / 'config.json'}'",
        ),
    ]:
        save_file(weights | more, source / "model.safetensors")
        assert words in message("--data", tmp_path / "data.bin")


def test_a_model_from_scratch_names_only_tokens_that_its_tokenizer_has(tmp_path, job):
    tokenizer = small_tokenizer.make_tokenizer(tmp_path / "model", marks_start=True)
    path = write_lines(tmp_path / "a.jsonl", [{"text": "the fox"}] * 20)
    tokens = tokenize(tmp_path, path, "--shard-tokens", 50)
    (np.arange(200) % 200).astype("<u2").tofile(tmp_path / "raw.bin")
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 320)
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4}
    borrowed = tmp_path / "borrowed.json"
    borrowed.write_text(json.dumps(sizes | {"bos_token_id": 300, "eos_token_id": 301}))
    (tmp_path / "text").write_text(small_tokenizer.WORDS)

    def train(model, data, *more):
        flags = ("--device", "cpu", "--seq-len", 8, "--steps", 1, "--val-fraction", 0)
        flags += ("--global-batch", 1, "--export", tmp_path / "export")
        return job(1, "tandem-lm", "--model", model, "--data", data, *flags, *more)

    for model, data, expected in [
        ("tiny", tmp_path / "raw.bin", (None, None)),
        (borrowed, tmp_path / "text", (None, None)),
        (borrowed, tokens / "*.npy", (0, 1)),
        ("30m", tokens, (0, 1)),
    ]:
        outcome = train(model, data)
        assert outcome.status == 0, outcome.err
        config = transformers.AutoConfig.from_pretrained(tmp_path / "export")
        assert (config.bos_token_id, config.eos_token_id) == expected
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported("the fox<end>").input_ids == tokenizer("the fox<end>").input_ids

    assert train(borrowed, tokens, "--out", tmp_path / "run").status == 0
    outcome = train(borrowed, tmp_path / "raw.bin", "--out", tmp_path / "run", "--eval-only")
    assert outcome.status == 0, outcome.err
    assert transformers.AutoConfig.from_pretrained(tmp_path / "export").eos_token_id == 1

    (tokens / "train_00001.npy").unlink()
    assert "so one is missing" in train("30m", tokens).err
    assert train(borrowed, tokens, "--allow-missing-shards").status == 0
