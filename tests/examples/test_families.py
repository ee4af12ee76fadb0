"""Each family and each kind of rope against transformers, from a config.json as people have it."""

import json

import pytest
from safetensors.numpy import load_file, save_file
from test_hugging_face import (
    BATCH,
    CLIP,
    DECAY,
    LENGTH,
    LR,
    STEPS,
    VOCABULARY,
    load,
    loss_on,
    reference,
    torch,
    transformers,
    write_tokens,
)

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 101,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
MIXED = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]
GEMMA = {"head_dim": 14, "sliding_window": 7, "query_pre_attn_scalar": 11}


def longrope(pairs, name="longrope"):
    short = [1 + 0.3 * i for i in range(pairs)]
    return {"type": name, "short_factor": short, "long_factor": [2 * x + 1 for x in short]}


# In the spelling of transformers 4, which most models at Hugging Face have.
QUICK = {
    "qwen3": {"head_dim": 14, "rope_theta": 300.0, "rope_scaling": YARN},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR},
    "smollm3": {"no_rope_layer_interval": 3},
    "olmo3": {"sliding_window": 7, "rope_scaling": YARN | {"attention_factor": 1.2}},
    "granite": {
        "embedding_multiplier": 3.3,
        "attention_multiplier": 0.21,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
    "phi3": {
        "partial_rotary_factor": 0.6,
        "rope_scaling": longrope(3),
        ORIGINAL: LENGTH - 1,
        "sliding_window": 9,
    },
}
MORE = {
    "olmo2": {"rope_theta": 200.0, "attention_bias": True},
    "olmo3 two-bases": {"sliding_window": 5, "layer_types": MIXED, "rope_theta": 100.0},
    "qwen3 windows": {
        "head_dim": 6,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 2,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "gemma3_text capped": GEMMA
    | {
        "layer_types": MIXED,
        "final_logit_softcapping": 3.0,
        "rope_local_base_freq": 50.0,
        "tie_word_embeddings": False,
    },
    "smollm3 windows": {
        "no_rope_layers": [0, 1, 1, 0],
        "use_sliding_window": True,
        "sliding_window": 6,
        "mlp_bias": True,
    },
    "phi3 short": {"rope_scaling": longrope(5, "su"), ORIGINAL: LENGTH + 1},
    "phi3 unscaled": {"partial_rotary_factor": 0.4},
    "llama linear": {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "llama gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "llama longrope": {"rope_scaling": longrope(5) | {ORIGINAL: 16, "factor": 3.0}},
    "mistral yarn": {
        "head_dim": 10,
        "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "qwen2 yarn": {
        "rope_theta": 100.0,
        "max_position_embeddings": 48,
        "rope_scaling": {"type": "yarn", "factor": 3.0, "beta_fast": 4, "truncate": False},
    },
}
CASES = QUICK | MORE


def save_random_model(folder, settings, respell=False):
    """`respell` leaves the config.json as transformers 5 writes it, with all of its defaults."""
    torch.manual_seed(2)
    folder.mkdir()
    path = folder / "config.json"
    path.write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # biases and norms too
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if not respell:
        path.write_text(json.dumps(settings))


def check_training(tmp_path, train, ranks, *flags):
    """Trains tmp_path/model here and in transformers, which then reads the export."""
    windows = write_tokens(tmp_path / "train.bin", 27)
    held_out = write_tokens(tmp_path / "val.bin", 7)
    losses, norms, val_loss = reference(load(tmp_path / "model"), windows, held_out)
    lines = train(
        ranks,
        *("--model", tmp_path / "model", "--data", tmp_path / "train.bin", "--no-shuffle"),
        *("--val-data", tmp_path / "val.bin", "--seq-len", LENGTH, "--steps", STEPS),
        *("--global-batch", BATCH, "--micro-batch", 2, "--lr", LR, "--schedule", "constant"),
        *("--warmup", 0, "--weight-decay", DECAY, "--clip", CLIP),
        *("--export", tmp_path / "export", *flags),
    )
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=0, abs=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=0, abs=1e-4)
    assert lines[-1]["val_loss"] == pytest.approx(val_loss, rel=0, abs=1e-4)
    exported = load(tmp_path / "export")
    assert loss_on(exported, held_out) == pytest.approx(val_loss, rel=0, abs=1e-4)
    return exported


def settings_of(case):
    return SIZES | {"model_type": case.split()[0]} | CASES[case]


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.full) for case in MORE)]
)
def test_fused_layers_follow_transformers(tmp_path, train, case):
    save_random_model(tmp_path / "model", settings_of(case))
    check_training(tmp_path, train, 1)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_plain_layers_follow_transformers_in_the_newer_spelling(tmp_path, train, case):
    save_random_model(tmp_path / "model", settings_of(case), respell=True)
    check_training(tmp_path, train, 2, "--plain-layers", "--recompute", 2)


@pytest.mark.parametrize("names", ["released", pytest.param("in memory", marks=pytest.mark.full)])
def test_gemmas_text_model_comes_out_of_a_multimodal_checkpoint(tmp_path, train, names):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    # The heads, their size, the scores' scale and the ropes' bases are left to the defaults.
    text = {key: SIZES[key] for key in ("vocab_size", "intermediate_size")}
    text |= {"hidden_size": 24, "num_hidden_layers": 6, "sliding_window": 7, "rope_scaling": LINEAR}
    settings = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    settings |= {"mm_tokens_per_image": 4, "eos_token_id": [1, 106]}
    save_random_model(tmp_path / "model", settings, respell=names != "released")
    prefix = {"released": "language_model.model.", "in memory": "model.language_model."}[names]
    path = tmp_path / "model" / "model.safetensors"
    tensors = {}
    for name, tensor in load_file(path).items():
        own = name.partition("language_model.")[2].removeprefix("model.")
        tensors[prefix + own if own else name] = tensor
    save_file(tensors, path, {"format": "pt"})

    exported = check_training(tmp_path, train, 2)
    assert type(exported).__name__ == "Gemma3ForCausalLM"
    assert exported.config.eos_token_id == [1, 106]
