"""Qwen3-MoE and Mixtral in and out of Hugging Face's folders, in both layouts of the experts."""

import json
import shutil

import numpy as np
import pytest
from conftest import BIN, read_metrics, run_alone, run_job

torch = pytest.importorskip("torch", reason="TANDEM_TORCH names a libtorch without Python")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

EXPERTS, LENGTH, BATCH = 12, 9, 12
SIZES = {
    "vocab_size": 301,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "pad_token_id": None,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": EXPERTS},
}
STEADY = ("--lr", 3e-3, "--schedule", "constant", "--warmup", 0)


def tensors_in(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: each for file in files for name, each in safetensors.load_file(file).items()}


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].dtype == tensor.dtype and torch.equal(ours[name], tensor), name


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


class Sparse:
    """A model that transformers has saved in both layouts, the usual one in several files."""

    def __init__(self, folder, family, dtype=torch.float32):
        self.folder, self.separate, self.stacked = folder, folder / "separate", folder / "stacked"
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.to(dtype).save_pretrained(self.separate, max_shard_size="40KB")
        model.save_pretrained(self.stacked, save_original_format=False)
        assert any(name.endswith(".experts.gate_up_proj") for name in tensors_in(self.stacked))
        assert any(".experts.11." in name for name in tensors_in(self.separate))
        tokens = np.random.default_rng(0).zipf(1.3, 4 * BATCH * LENGTH + 1) % 200 + 3
        tokens.astype("<u2").tofile(folder / "data.bin")
        self.windows = torch.from_numpy(tokens).unfold(0, LENGTH + 1, LENGTH)

    def run(self, ranks, *flags, model=None, status=0):
        data = self.folder / "data.bin"
        outcome = run_job(
            ranks,
            *("tandem-lm", "--device", "cpu", "--model", model or self.separate),
            *("--data", data, "--val-data", data, "--seq-len", LENGTH),
            *("--global-batch", BATCH, "--no-shuffle", *flags),
        )
        assert outcome.status == status, outcome.err
        return outcome

    def export(self, run, name, *flags):
        done = run_alone(BIN / "tandem", "checkpoint", "export", run, self.folder / name, *flags)
        assert done.status == 0, done.err
        return self.folder / name

    def logits(self, model):
        with torch.no_grad():
            return model(input_ids=self.windows[:, :-1]).logits

    def loss(self, model):
        logits, targets = self.logits(model).flatten(0, 1), self.windows[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, targets).item()


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("mixtral", marks=pytest.mark.full)])
def test_either_layout_comes_out_as_the_other_bit_for_bit(tmp_path, family):
    sparse = Sparse(tmp_path, family)
    stacked, separate = tmp_path / "our stacked", tmp_path / "our separate"
    to_stacked = ("--export", stacked, "--export-experts", "stacked")
    shown = sparse.run(4, "--eval-only", "--expert-size", 2, *to_stacked).out
    sparse.run(3, "--eval-only", "--expert-size", 3, "--export", separate, model=sparse.stacked)
    assert_same_bits(tensors_in(stacked), tensors_in(sparse.stacked))
    assert_same_bits(tensors_in(separate), tensors_in(sparse.separate))

    original = load(sparse.separate)
    validation = json.loads(shown.splitlines()[-1])
    assert validation["val_loss"] == pytest.approx(sparse.loss(original), rel=0, abs=1e-5)
    for folder in (stacked, separate):
        assert torch.equal(sparse.logits(load(folder)), sparse.logits(original))


def test_a_run_moves_between_sizes_and_its_checkpoint_exports_what_it_does(tmp_path):
    sparse = Sparse(tmp_path, "mixtral")
    run, straight, final = tmp_path / "run", tmp_path / "straight", tmp_path / "final"
    flags = (*STEADY, "--ema", 0.5, "--eval-every", 1, "--keep-best")
    sparse.run(1, *flags, "--out", straight, "--steps", 3)
    flags += ("--out", run)
    shown = sparse.run(4, *flags, "--steps", 1, "--expert-size", 2, "--context-size", 2).out
    resumed = sparse.run(3, *flags, "--steps", 2, "--expert-size", 3).out
    sparse.run(4, *flags, "--steps", 3, "--expert-size", 2, "--export", final)

    lines, expected = read_metrics(run), read_metrics(straight)
    for key in ("loss", "grad_norm", "val_loss", "aux_loss", "expert_load_max", "expert_load_min"):
        values = [line[key] for line in expected]
        assert [line[key] for line in lines] == pytest.approx(values, rel=0, abs=1e-5), key
    assert all(line["expert_load_min"] < 1 < line["expert_load_max"] for line in lines)
    tokens = [line["tokens_per_s"] * line["step_ms"] / 1000 for line in lines]
    assert tokens == pytest.approx([BATCH * LENGTH] * 3, rel=1e-3)
    best = min(line["val_loss"] for line in lines)
    assert sparse.loss(load(final)) == pytest.approx(best, rel=0, abs=1e-5)

    original = load(sparse.separate)
    total = sum(each.numel() for each in original.parameters())
    experts = sum(each.numel() for each in original.parameters() if each.dim() == 3)
    active = 1 - experts * (1 - 3 / EXPERTS) / total
    assert f"are active for a token, which is {100 * active:.1f}%" in shown
    assert "shared out among 2 ranks, and each share is sharded over 2" in shown
    assert "each sequence is split over 2 ranks" in shown
    assert "aux_loss" in shown and "expert_load_max" in shown
    assert "the auxiliary loss is weighted by 0.001\n" in resumed
    assert "the auxiliary loss was" not in resumed and "max_position_embeddings" not in resumed

    separate = sparse.export(run, "tool separate")
    stacked = sparse.export(run, "tool stacked", "--experts", "stacked")
    assert tensors_in(separate).keys() == tensors_in(sparse.separate).keys()
    assert_same_bits(tensors_in(stacked), load(separate).state_dict())
    reference = tensors_in(sparse.export(straight, "reference"))
    for name, tensor in tensors_in(separate).items():
        assert (tensor - reference[name]).abs().mean() < 1e-5, name
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        rounded = {key: each.to(dtype) for key, each in tensors_in(separate).items()}
        assert_same_bits(tensors_in(sparse.export(run, name, "--dtype", name)), rounded)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_frozen_experts_resumes_at_another_size_and_loads_in_peft(tmp_path, family):
    peft = pytest.importorskip("peft")
    sparse = Sparse(tmp_path, family)
    run, adapter, merged = tmp_path / "run", tmp_path / "adapter", tmp_path / "merged"
    flags = (*STEADY, "--lora-rank", 2, "--out", run)
    sparse.run(3, *flags, "--steps", 1, "--expert-size", 3, "--dtype", "bf16")
    exports = ("--export-adapter", adapter, "--export", merged)
    sparse.run(4, *flags, "--steps", 3, "--expert-size", 2, *exports)

    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    loaded = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    assert_same_bits(loaded, safetensors.load_file(adapter / "adapter_model.safetensors"))
    final = pytest.approx(read_metrics(run)[-1]["val_loss"], rel=0, abs=1e-5)
    assert sparse.loss(tuned) == final
    assert sparse.loss(load(merged)) == final
    assert sparse.loss(load(sparse.separate)) != final

    ours, base = tensors_in(merged), tensors_in(sparse.separate)
    assert all(torch.equal(ours[name], base[name]) for name in base if ".experts." in name)
    assert_same_bits(tensors_in(sparse.export(run, "by tool")), ours)
    assert_same_bits(tensors_in(sparse.export(run, "moved", "--base", sparse.stacked)), ours)


@pytest.mark.full
def test_frozen_experts_that_bf16_has_rounded_are_exported_as_they_were(tmp_path):
    sparse = Sparse(tmp_path, "qwen3_moe")
    flags = ("--freeze", "experts", "--dtype", "bf16", "--expert-size", 2, "--steps", 1, *STEADY)
    sparse.run(4, *flags, "--export", tmp_path / "tuned")
    ours, base = tensors_in(tmp_path / "tuned"), tensors_in(sparse.separate)
    for name, tensor in base.items():
        assert torch.equal(ours[name], tensor) == (".experts." in name), name


@pytest.mark.full
def test_muon_is_described_and_stays_while_the_auxiliary_loss_may_change(tmp_path):
    sparse = Sparse(tmp_path, "mixtral")
    run = ("--out", tmp_path / "run", *STEADY)
    shown = sparse.run(2, *run, "--steps", 1, "--optimizer", "muon", "--expert-size", 2).out
    blocks = [each for each in load(sparse.separate).model.layers.parameters() if each.dim() > 1]
    matrices, elements = 2 * (4 + 1 + 3 * EXPERTS), sum(each.numel() for each in blocks)
    assert f"Muon takes {matrices} matrices of the layers, with {elements} parameters" in shown
    refusal = sparse.run(1, *run, "--steps", 2, "--allow-changes", status=1)
    assert "Resume with --optimizer muon" in refusal.err and "parameters" not in refusal.out

    final = tmp_path / "final"
    sparse.run(3, *run, "--steps", 2, "--optimizer", "muon", "--aux-loss", 0, "--export", final)
    assert ["aux_loss" in line for line in read_metrics(tmp_path / "run")] == [True, False]
    assert load(final).config.router_aux_loss_coef == 0.001


def test_a_run_states_its_auxiliary_loss_and_a_length_beyond_the_pretrained_context(tmp_path):
    sparse = Sparse(tmp_path, "mixtral")
    config = sparse.separate / "config.json"
    short = {"max_position_embeddings": LENGTH - 1}
    config.write_text(json.dumps(json.loads(config.read_text()) | short))
    run = ("--out", tmp_path / "run", *STEADY)
    shown = sparse.run(2, *run, "--steps", 1, "--aux-loss", 0).out
    assert "the auxiliary loss is off\n" in shown
    assert shown.count(f"{LENGTH} tokens exceed the model's max_position_embeddings, 8;") == 1
    shown = sparse.run(1, *run, "--steps", 2).out
    assert "the auxiliary loss was off; it is now weighted by 0.001\n" in shown

    # Random weights have no context to exceed. This job ends where it would make the optimizer.
    refusal = sparse.run(1, "--freeze", "layers", "--optimizer", "muon", model=config, status=1)
    assert "max_position_embeddings" not in refusal.out
    assert "narrow --freeze, or use --optimizer adamw" in refusal.err


def test_a_missing_expert_is_named_as_the_files_name_it(tmp_path):
    sparse = Sparse(tmp_path, "mixtral")
    broken, name = tmp_path / "broken", "model.layers.1.block_sparse_moe.experts.10.w3.weight"
    shutil.copytree(sparse.stacked, broken)
    tensors = tensors_in(sparse.separate)
    del tensors[name]
    safetensors.save_file(tensors, broken / "model.safetensors")
    assert f"'{name}' is missing" in sparse.run(2, "--eval-only", model=broken, status=1).err


def test_programs_offer_only_the_flags_that_they_heed():
    if not (BIN / "tandem-images").exists():
        pytest.skip("built without tandem::vision")
    flags = ("--expert-size", "--aux-loss", "--export-experts", "--context-size")
    language, images = (run_job(1, name, "--help").out for name in ("tandem-lm", "tandem-images"))
    assert all(flag in language and flag not in images for flag in flags)
    refused = run_job(1, "tandem-images", "--data", "anywhere", "--optimizer", "muon")
    assert refused.status == 1 and "--optimizer muon is for linear layers" in refused.err
