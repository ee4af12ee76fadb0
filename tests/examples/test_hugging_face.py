"""tandem-lm against transformers' LlamaForCausalLM and torch.optim.AdamW."""

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="TANDEM_TORCH names a libtorch without Python")
transformers = pytest.importorskip("transformers")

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
