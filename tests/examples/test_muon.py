"""tandem-lm with --optimizer muon against transformers, torch.optim.Muon and torch.optim.AdamW."""

import functools

import pytest
from conftest import full, read_metrics, run_job
from sequence_reference import BATCH, LENGTH, MIXTRAL, QWEN, SIZES, step_figures, write_windows
from test_families import save_random_model
from test_hugging_face import CLIP, DECAY, load, torch

STEPS, LR, TOLERANCE = 5, 3e-3, 1e-3
DENSE = {key: SIZES[key] for key in ("vocab_size", "intermediate_size", "num_hidden_layers")}
DENSE |= {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2}
LLAMA = DENSE | {"model_type": "llama", "attention_bias": True}
PHI = DENSE | {"model_type": "phi3", "pad_token_id": 3, "eos_token_id": 2}


def matrices_in(config, name, tensor, joined_as_one):
    """Views of the matrices that a block's parameter, or its gradient, consists of."""
    members = tensor.unbind() if tensor.dim() == 3 else [tensor]
    if "gate_up_proj" in name and not joined_as_one:
        return [part for member in members for part in member.chunk(2)]
    if "qkv_proj" in name and not joined_as_one:
        keys = (len(tensor) - config.hidden_size) // 2
        return tensor.split([config.hidden_size, keys, keys])
    return members


def train_plainly(model, sequences, size, muon=True, joined_as_one=False):
    """Each step's loss and gradient norm, on batches of `size`."""
    named = dict(model.named_parameters())
    taken = {name: p for name, p in named.items() if muon and ".layers." in name and p.dim() > 1}
    rest = [p for name, p in named.items() if name not in taken]

    def views(of):
        parts = (matrices_in(model.config, n, of(p), joined_as_one) for n, p in taken.items())
        return [matrix for each in parts for matrix in each]

    groups = [
        {"params": [p for p in rest if p.dim() >= 2], "weight_decay": DECAY},
        {"params": [p for p in rest if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))]
    matrices = views(lambda p: p.data)
    if muon:
        optimizers.append(torch.optim.Muon(matrices, LR, DECAY, adjust_lr_fn="match_rms_adamw"))
    figures = []
    for step in range(STEPS):
        batch = [sequences[i % len(sequences)] for i in range(step * size, (step + 1) * size)]
        loss = step_figures(model, batch)["loss"]
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()]
        for matrix, gradient in zip(matrices, views(lambda p: p.grad), strict=True):
            matrix.grad = gradient
        for optimizer in optimizers:
            # The warm-up of two steps shows that both algorithms follow the schedule.
            for group in optimizer.param_groups:
                group["lr"] = LR * min(1, (step + 1) / 2)
            optimizer.step()
        model.zero_grad()
    return figures


def route_by_token(model):
    """Gives each token its experts by a wide margin, so that no rounding in bf16 changes them."""
    embedding = model.model.embed_tokens.weight.data
    experts = len(model.model.layers[0].mlp.gate.weight)
    chosen = torch.rand(len(embedding), experts).topk(model.config.num_experts_per_tok).indices
    embedding[:, :experts].scatter_(1, chosen, 2.0)
    for layer in model.model.layers:
        router = layer.mlp.gate.weight.data
        router.mul_(0.1).add_(0.5 * torch.eye(*router.shape))


class Reference:
    """Writes a model and its data into `folder`, and trains it."""

    def __init__(self, folder, settings, batch):
        save_random_model(folder / "model", settings)
        is_sparse = "num_experts_per_tok" in settings
        if is_sparse:
            model = load(folder / "model")
            route_by_token(model)
            model.save_pretrained(folder / "model")
        self.folder, self.batch = folder, batch
        self.sequences = write_windows(folder / "train.bin", 31)
        write_windows(folder / "val.bin", 2)
        self.figures = self.train()
        self.flags = (
            *("--model", folder / "model", "--data", folder / "train.bin", "--no-shuffle"),
            *("--seq-len", LENGTH, "--global-batch", batch, "--lr", LR, "--schedule", "constant"),
            *("--warmup", 2, "--weight-decay", DECAY, "--clip", CLIP, "--optimizer", "muon"),
            *("--val-data", folder / "val.bin"),
            *(("--aux-loss", 0) if is_sparse else ()),
        )

    def train(self, **options):
        model = load(self.folder / "model", experts_implementation="eager")
        return train_plainly(model, self.sequences, self.batch, **options)

    def error_of(self, figures):
        return max(abs(a - b) for a, b in zip(figures, self.figures, strict=True))

    def check(self, lines):
        figures = [line[key] for line in lines for key in ("loss", "grad_norm")]
        assert figures == pytest.approx(self.figures, rel=0, abs=TOLERANCE)


@pytest.fixture(scope="module")
def reference_of(tmp_path_factory):
    models = {"llama": LLAMA, "phi3": PHI, "qwen3_moe": QWEN, "mixtral": MIXTRAL}

    @functools.cache
    def get(name, batch):
        return Reference(tmp_path_factory.mktemp(name), models[name], batch)

    return get


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        ("llama", 1, ""),
        ("phi3", 3, "--micro-batch 2"),
        ("qwen3_moe", 2, "--expert-size 2"),
        full("llama", 2, "--offload optimizer --plain-layers"),
        full("llama", 3, "--shard-embeddings on --context-size 3"),
        full("llama", 4, "--shard-size 2 --recompute all"),
        full("llama", 5, "--micro-batch 1"),
        full("llama", 6, "--memory-budget 1G"),
        full("phi3", 1, ""),
        full("phi3", 6, "--shard-size 3 --micro-batch 1 --accumulate-by layer"),
        full("qwen3_moe", 1, ""),
        full("qwen3_moe", 4, "--expert-size 2 --offload optimizer"),
        full("qwen3_moe", 5, ""),
        full("qwen3_moe", 6, "--expert-size 3 --shard-size 3"),
        full("mixtral", 6, "--expert-size 6"),
    ],
)
def test_loss_and_norm_follow_torch(reference_of, train, model, ranks, flags):
    reference = reference_of(model, BATCH // ranks * ranks)
    reference.check(train(ranks, *reference.flags, "--steps", STEPS, *flags.split()))


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("llama", {"muon": False}),
        ("phi3", {"joined_as_one": True}),
        ("qwen3_moe", {"joined_as_one": True}),
    ],
)
def test_the_tolerance_tells_adamw_and_joined_matrices_apart(reference_of, model, fault):
    reference = reference_of(model, BATCH)
    assert reference.error_of(reference.train(**fault)) > 3 * TOLERANCE


def test_a_run_goes_on_with_other_ranks_and_expert_sizes_but_not_with_adamw(reference_of, tmp_path):
    reference = reference_of("qwen3_moe", BATCH)
    flags = (*reference.flags, "--device", "cpu", "--out", tmp_path)
    for steps, ranks, size in [(2, 2, 2), (3, 3, 1), (STEPS, 1, 1)]:
        outcome = run_job(ranks, "tandem-lm", *flags, "--steps", steps, "--expert-size", size)
        assert outcome.status == 0, outcome.err
    reference.check(read_metrics(tmp_path))

    with_adamw = ["adamw" if flag == "muon" else flag for flag in flags]
    outcome = run_job(1, "tandem-lm", *with_adamw, "--steps", STEPS + 1)
    assert outcome.status != 0
    assert "muon" in outcome.err.lower()


@pytest.mark.full
@pytest.mark.parametrize("flags", ["", "--expert-size 2 --offload optimizer"])
def test_our_kernels_on_an_emulated_gpu_follow_torch(reference_of, tmp_path, flags):
    reference = reference_of("qwen3_moe", BATCH)
    more = ("--device", "cuda", "--dtype", "fp32", "--out", tmp_path, *flags.split())
    outcome = run_job(2, "tandem-lm-emulated", *reference.flags, "--steps", STEPS, *more)
    assert (outcome.status, outcome.err) == (0, "")
    reference.check(read_metrics(tmp_path))
