"""transformers in one process, a sequence at a time, and tandem-lm's figures against that."""

import numpy as np
import pytest
from test_families import save_random_model
from test_hugging_face import CLIP, DECAY, LR, load, torch
from test_packing import write_chats

VOCABULARY, BATCH, STEPS = 61, 12, 4
# No count of ranks from 2 to 6 divides it.
LENGTH = 23
IGNORED = -100
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
QWEN = SIZES | {
    "model_type": "qwen3_moe",
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
    # Large enough that a factor of the ranks in it would show.
    "router_aux_loss_coef": 0.3,
}
MIXTRAL = SIZES | {
    "model_type": "mixtral",
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 7,
    "router_aux_loss_coef": 0.2,
}


def write_windows(path, count):
    """Returns each sequence's tokens and targets."""
    tokens = np.random.default_rng(count).zipf(1.3, count * LENGTH + 1) % VOCABULARY
    tokens.astype("<u2").tofile(path)
    return [
        (each[:-1], each[1:]) for each in torch.from_numpy(tokens).unfold(0, LENGTH + 1, LENGTH)
    ]


def write_conversations(folder, count):
    """The same for conversations of uneven length, whose first part has no loss."""
    chance = np.random.default_rng(count)
    conversations = [chance.integers(0, VOCABULARY, n) for n in chance.integers(2, LENGTH, count)]
    write_chats(folder, conversations, prompt_share=0.4)
    sequences = []
    for tokens in map(torch.from_numpy, conversations):
        targets = tokens.masked_fill(torch.arange(len(tokens)) < int(0.4 * len(tokens)), IGNORED)
        sequences.append((tokens[:-1], targets[1:]))
    return sequences


def step_figures(model, sequences):
    """The mean losses per counted target, and of a sparse model the experts' load."""
    is_sparse = hasattr(model.config, "num_experts_per_tok")
    loss = aux_loss = count = load_by_expert = 0
    for tokens, targets in sequences:
        result = model(tokens[None], **{"output_router_logits": True} if is_sparse else {})
        counted = (targets != IGNORED).sum()
        loss += torch.nn.functional.cross_entropy(result.logits[0], targets, reduction="sum")
        count += counted
        if is_sparse:
            aux_loss += counted * result.aux_loss
            logits = torch.stack(result.router_logits)
            chosen = logits.topk(model.config.num_experts_per_tok).indices
            load_by_expert += torch.nn.functional.one_hot(chosen, logits.size(2)).sum((1, 2))
    if not is_sparse:
        return {"loss": loss / count}
    shares = load_by_expert / load_by_expert.double().mean()
    extremes = {"expert_load_max": shares.max(), "expert_load_min": shares.min()}
    return {"loss": loss / count, "aux_loss": aux_loss / count} | extremes


class Reference:
    """Writes a model and its data into `folder`, and trains it. `edit` changes its weights."""

    def __init__(self, folder, settings, conversations=False, aux_loss=None, edit=None):
        save_random_model(folder / "model", settings)
        model = load(folder / "model", experts_implementation="eager")
        if edit:
            with torch.no_grad():
                edit(model)
            model.save_pretrained(folder / "model")
        write, suffix = (write_conversations, "") if conversations else (write_windows, ".bin")
        data, held_out = folder / f"train{suffix}", folder / f"val{suffix}"
        # An epoch ends in the middle of a step, and the validation set fills no last batch.
        sequences, validation = write(data, 31), write(held_out, 7)
        self.flags = (
            *("--model", folder / "model", "--data", data, "--val-data", held_out, "--no-shuffle"),
            *("--seq-len", LENGTH, "--steps", STEPS, "--global-batch", BATCH, "--lr", LR),
            *("--schedule", "constant", "--warmup", 0, "--weight-decay", DECAY, "--clip", CLIP),
            *(() if aux_loss is None else ("--aux-loss", aux_loss)),
        )
        factor = settings.get("router_aux_loss_coef", 0) if aux_loss is None else aux_loss
        groups = [
            {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": DECAY},
            {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), eps=1e-8)
        self.lines = []
        for step in range(STEPS):
            batch = [sequences[i % len(sequences)] for i in range(step * BATCH, (step + 1) * BATCH)]
            line = step_figures(model, batch)
            if factor == 0:
                line.pop("aux_loss", None)
            (line["loss"] + factor * line.get("aux_loss", 0)).backward()
            line["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            self.lines.append({key: value.item() for key, value in line.items()})
        self.lines[-1]["val_loss"] = step_figures(model, validation)["loss"].item()

    def check(self, lines):
        assert len(lines) == STEPS
        for line, expected in zip(lines, self.lines, strict=True):
            assert {key: line.get(key) for key in expected} == pytest.approx(
                expected, rel=0, abs=1e-4
            )
