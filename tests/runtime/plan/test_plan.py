"""`tandem plan` as its users run it, and a run that only fits because it is sharded."""

import json
import re
import shutil

import pytest
from conftest import BIN, read_metrics, run_alone, run_job

SHAPE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA2_7B = (32000, 4096, 11008, 32, 32, 32)
LLAMA2_70B = (32000, 8192, 28672, 80, 64, 8)
CATEGORIES = ("weights", "gradients", "optimizer_state", "buffers", "activations", "logits")
JOB = ("--model", "llama3-8b", "--ranks", 8, "--seq-len", 8192, "--micro-batch", 4, "--gpu", "a100")


def write_model(folder, shape):
    path = folder / "model.json"
    path.write_text(json.dumps(dict(zip(SHAPE, shape, strict=True))))
    return path


def write_tokens(folder):
    path = folder / "tokens.bin"
    path.write_bytes(b"\1\0\2\0\3\0" * 1000)
    return path


def plan(*flags):
    outcome = run_alone(BIN / "tandem", "plan", "--json", *flags)
    assert (outcome.status, outcome.err) == (0, "")
    return json.loads(outcome.out)


# From YaFSDP's README. The share of the network's rate was fitted to these five, with the
# embedding and head in the root.
@pytest.mark.parametrize(
    ("shape", "ranks", "seq_len", "recompute", "seconds"),
    [
        (LLAMA2_7B, 64, 2048, 0, 0.81),
        (LLAMA2_7B, 64, 8192, 0, 2.23),
        (LLAMA2_7B, 128, 4096, 0, 1.19),
        (LLAMA2_70B, 256, 2048, 10, 6.97),
        (LLAMA2_70B, 256, 4096, 50, 11.07),
    ],
)
@pytest.mark.parametrize("embeddings", ["off", "auto"])
def test_published_a100_runs_are_predicted_within_a_fifth_and_to_fit(
    tmp_path, shape, ranks, seq_len, recompute, seconds, embeddings
):
    predicted = plan(
        *("--model", write_model(tmp_path, shape), "--ranks", ranks, "--seq-len", seq_len),
        *("--micro-batch", 1, "--recompute", recompute, "--gpu", "a100", "--reduce-dtype", "bf16"),
        *("--plain-layers", "--shard-embeddings", embeddings),
    )
    assert predicted["step_seconds"] == pytest.approx(seconds, rel=0.2)
    assert predicted["fits"]


def test_the_categories_add_up_and_stand_beside_plain_data_parallelism():
    predicted = plan(*JOB)
    count = predicted["parameters"]
    assert count == 8_030_261_248  # as published
    sharded, plain = predicted["memory"], predicted["data_parallel_memory"]
    assert predicted["peak_bytes"] == sum(sharded["adamw"][name] for name in CATEGORIES)
    assert [plain[use]["optimizer_state"] / count for use in plain] == [8, 4, 0]
    assert [sharded[use]["optimizer_state"] / count for use in sharded] == [1, 0.5, 0]
    assert predicted["sent_bytes"]["data_parallel"] == 7 * count
    assert predicted["computed_flops"] == pytest.approx(predicted["model_flops"])


def test_llama_3_8b_with_lora_fits_24_gib_on_one_gpu():
    job = ("--model", "llama3-8b", "--gpu", "a100", "--seq-len", 4096, "--micro-batch", 2)
    predicted = plan(*job, "--recompute", "all", "--lora-rank", 16)
    assert predicted["total_bytes"] <= 24 << 30
    base, adapters = 8_030_261_248, 41_943_040  # as peft counts them
    assert (predicted["parameters"], predicted["trained_parameters"]) == (base + adapters, adapters)
    larger = plan(*job, "--lora-rank", 16)  # whose peak is in a step, and not at the start
    for memory in (larger["memory"]["adamw"], larger["data_parallel_memory"]["adamw"]):
        assert memory["weights"] == 2 * base + 4 * adapters
        assert (memory["gradients"], memory["optimizer_state"]) == (4 * adapters, 8 * adapters)
    text = run_alone(BIN / "tandem", "plan", *job, "--recompute", "all", "--lora-rank", 16).out
    assert "(41.9 M trained)" in text
    assert re.search(r"gradients +0.16 ", text)
    assert "That is while the model is built" in text


def test_frozen_weights_are_gathered_but_not_reduced():
    whole, lora = plan(*JOB), plan(*JOB, "--lora-rank", 16)
    share = lora["trained_parameters"] / whole["parameters"]
    sent, in_full = lora["sent_bytes"], whole["sent_bytes"]
    assert sent["reductions"] == pytest.approx(share * in_full["reductions"])
    assert sent["data_parallel"] == pytest.approx(share * in_full["data_parallel"])
    assert 0.85 * in_full["gathers"] < sent["gathers"] < in_full["gathers"]  # but the root's
    kept = plan(*JOB, "--lora-rank", 16, "--weight-buffers", "all")["sent_bytes"]
    assert kept["gathers"] == kept["reductions"] / 2  # the adapters', in bf16


def test_a_frozen_weight_has_no_product_for_its_gradient_and_frozen_first_layers_no_backward():
    def flops(*patterns):
        return plan(*JOB, *(word for each in patterns for word in ("--freeze", each)))[
            "model_flops"
        ]

    tokens = 4 * 8192
    assert flops() - flops("down_proj") == pytest.approx(2 * tokens * 32 * 4096 * 14336)
    head = 2 * tokens * 4096 * 128256
    layer_forward = (flops() - 3 * head) / 32 / 3
    assert flops("embed_tokens", "layers.[0-7]") == pytest.approx(flops() - 8 * 2 * layer_forward)


def test_lora_targets_are_repeated_or_joined_by_commas():
    flags = ("--lora-rank", 8, "--lora-targets", "q_proj,v_proj", "--lora-targets", "lm_head")
    per_layer = 8 * (4096 + 4096) + 8 * (4096 + 1024)
    assert plan(*JOB, *flags)["trained_parameters"] == 32 * per_layer + 8 * (4096 + 128256)


def test_a_name_at_hugging_face_needs_only_its_config_in_the_cache(tmp_path, monkeypatch):
    cached = tmp_path / "models--some--llama"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text("1a" * 20)
    folder = cached / "snapshots" / ("1a" * 20)
    folder.mkdir(parents=True)
    write_model(folder, LLAMA2_7B).rename(folder / "config.json")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert plan("--model", "some/llama")["parameters"] == 6_738_415_616  # as published


def test_the_fewest_recomputed_layers_fit_and_one_fewer_do_not():
    fewest = plan(*JOB)["fewest_recomputed"]
    assert plan(*JOB, "--recompute", fewest)["fits"]
    assert not plan(*JOB, "--recompute", fewest - 1)["fits"]
    text = run_alone(BIN / "tandem", "plan", *map(str, JOB)).out
    assert "is predicted not to fit" in text
    assert f"The fewest recomputed layers that fit: {fewest}." in text
    assert plan(*JOB, "--memory", "20GiB")["fewest_recomputed"] is None


def test_by_layer_many_micro_batches_send_what_one_does_and_hold_what_all_do():
    one = plan(*JOB, "--recompute", "all")
    eight, by_layer = (
        plan(*JOB, "--recompute", "all", "--global-batch", 256, "--accumulate-by", order)
        for order in ("batch", "layer")
    )
    assert by_layer["sent_bytes"] == one["sent_bytes"] != eight["sent_bytes"]
    assert by_layer["computed_flops"] == pytest.approx(eight["computed_flops"])
    inputs_of_layers = 32 * 4 * 8192 * 4096 * 2
    assert by_layer["peak_bytes"] - eight["peak_bytes"] > 7 * 0.9 * inputs_of_layers


def test_a_link_between_nodes_needs_nodes():
    outcome = run_alone(BIN / "tandem", "plan", "--model", "30m", "--inter-bandwidth", 1e8)
    assert (outcome.status, "add --ranks-per-node" in outcome.err) == (1, True)


def test_a_measured_rate_and_link_give_compute_and_communication_their_times():
    predicted = plan(
        *("--model", "30m", "--ranks", 2, "--ranks-per-node", 1, "--micro-batch", 4),
        *("--global-batch", 20, "--flops", 5e10, "--inter-bandwidth", 1e8, "--latency", 0),
    )
    compute, communication = predicted["compute_seconds"], predicted["communication_seconds"]
    assert compute == pytest.approx(predicted["model_flops"] / 5e10)
    assert communication == pytest.approx(predicted["sent_bytes"]["total"] / 1e8)
    assert max(compute, communication) < predicted["step_seconds"] < compute + communication


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--gpu", "a10"), "use one of a100"),
        (("--dtype", "fp8"), "a100 has no FP8; use --dtype bf16, or one of h100"),
        (("--dtype", "fp8", "--gpu", "h100", "--plain-layers"), "leave one out"),
        (("--fp8-min-width", 64), "needs --dtype fp8"),
        (("--model", "llama3-1b", "--shard-embeddings", "on"), "use auto or off"),
        (("--shard-size", 3), "3 does not divide 8 ranks"),
        (("--global-batch", 12), "use 8 or 16"),
        (("--weight-buffers", 1), "--weight-buffers (N or all) is '1'"),
        (("--flops", "nan"), "--flops is 'nan'"),
        (("--ranks", 10**7), "from 1 to 1048576"),
        (("--seq-len", 10**9, "--micro-batch", 10**9), "the planner counts up to"),
        (("--lora-targets", "q_proj"), "--lora-targets needs --lora-rank"),
        (("--lora-rank", 8, "--lora-targets", "query"), "query"),
        (("--freeze", "vision_tower"), "vision_tower"),
        (("--freeze", "*"), "nothing to train"),
        (("--model", "llama9"), "neither a file, a folder nor a preset"),
    ],
)
def test_a_bad_request_is_refused_with_its_remedy(flags, words):
    outcome = run_alone(BIN / "tandem", "plan", *JOB, *flags)
    assert (outcome.status, outcome.out) == (1, "")
    assert words in outcome.err


def test_more_buffers_than_can_be_simulated_quickly_are_refused(tmp_path):
    model = write_model(tmp_path, (256, 64, 128, 4096, 8, 8))
    outcome = run_alone(BIN / "tandem", "plan", "--model", model, "--weight-buffers", "all")
    assert "for 4096 layers the planner simulates up to 156" in outcome.err


def test_the_kernels_are_those_of_the_flag_or_else_of_the_environment(monkeypatch):
    ours, libtorchs = plan(*JOB), plan(*JOB, "--kernels", "libtorch")
    assert ours["step_seconds"] < libtorchs["step_seconds"]
    monkeypatch.setenv("TANDEM_KERNELS", "libtorch")
    assert plan(*JOB) == libtorchs


@pytest.mark.parametrize("choice", [("--plain-layers",), ("--lora-rank", 4)])
def test_a_step_that_the_trainer_measured_plans_other_jobs_as_the_description_does(
    tmp_path, choice
):
    profile = tmp_path / "step.json"
    outcome = run_job(
        *(1, BIN / "tandem-lm", "--device", "cpu", "--steps", 3, "--seq-len", 32),
        *("--global-batch", 8, "--micro-batch", 4, "--val-fraction", 0, *choice),
        *("--data", write_tokens(tmp_path), "--token-dtype", "u16", "--profile", profile),
    )
    assert outcome.status == 0, outcome.err
    job = ("--ranks", 4, "--micro-batch", 16, "--recompute", 2)
    measured = plan("--model", profile, *job)
    described = plan("--model", "tiny", "--seq-len", 32, *choice, *job)
    assert measured.keys() == described.keys()
    assert measured["sent_bytes"] == described["sent_bytes"]
    assert measured["peak_bytes"] == pytest.approx(described["peak_bytes"], rel=0.05)
    assert "samples/s" in run_alone(BIN / "tandem", "plan", "--model", profile).out


@pytest.mark.full
def test_a_run_that_is_out_of_memory_trains_with_the_flags_that_it_names(tmp_path):
    def train(*flags):
        return run_job(
            *(1, shutil.which("prlimit"), f"--data={1280 << 20}", BIN / "tandem-lm"),
            *("--device", "cpu", "--threads", 1, "--steps", 1, "--val-fraction", 0),
            *("--data", write_tokens(tmp_path), "--token-dtype", "u16"),
            *("--global-batch", 512, *flags),
        )

    failed = train()
    assert failed.status != 0
    assert "a rank needs" in failed.err and "activations" in failed.err, failed.err
    flags = re.search(r"It would fit with.*\n.*?(--.*?)  \(", failed.err)
    assert flags, failed.err
    outcome = train(*flags[1].split())
    assert outcome.status == 0, outcome.err


@pytest.mark.full
def test_a_model_too_large_for_one_capped_process_trains_on_four(tmp_path):
    cap = 1280 << 20
    # This limit also counts some 480 MiB of libraries and stacks that are never touched.
    data_limit = cap + (80 << 20)
    model = write_model(tmp_path, (256, 512, 1408, 28, 8, 8))
    job = ("--model", model, "--seq-len", 8, "--global-batch", 4)
    alone, sharded = (plan(*job, "--ranks", ranks, "--memory", cap) for ranks in (1, 4))
    assert 16 * alone["parameters"] > data_limit  # weights, gradients and AdamW's two moments
    assert (alone["fits"], sharded["fits"]) == (False, True)

    def train(ranks):
        return run_job(
            *(ranks, shutil.which("prlimit"), f"--data={data_limit}", BIN / "tandem-lm", *job),
            *("--device", "cpu", "--threads", 1, "--steps", 2, "--no-save", "--val-fraction", 0),
            *("--data", write_tokens(tmp_path), "--token-dtype", "u16"),
            *("--out", tmp_path / f"on {ranks}"),
            "--no-share-buffers",  # which the cap would not count
        )

    failed = train(1)
    assert failed.status != 0
    assert "allocate memory" in failed.err
    assert "No flags make it fit on 1 rank(s). It would fit on 4 " in failed.err
    outcome = train(4)
    assert outcome.status == 0, outcome.err
    lines = read_metrics(tmp_path / "on 4")
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert lines[-1]["peak_rss_mib"] < cap >> 20
