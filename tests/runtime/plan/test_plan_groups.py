"""`tandem plan` with experts, split sequences and Muon."""

import math
import re

import pytest
from conftest import BIN, ROOT, run_alone, run_job
from test_plan import write_tokens
from test_plan_options import PARAMETERS_8B, advice_in, plan, text_of

QWEN = "--model qwen3-30b-a3b --ranks 8 --gpu h100 --seq-len 4096 --micro-batch 4"
QWEN_LONG = f"{QWEN} --seq-len 131072 --micro-batch 1"
LLAMA = "--model llama3-8b --ranks 8 --gpu h100 --micro-batch 1"
LONG = f"{LLAMA} --seq-len 131072"


@pytest.mark.parametrize(
    ("model", "total", "unused"),
    [
        ("qwen3-30b-a3b", 30_532_122_624, 48 * 120 * 3 * 2048 * 768),
        ("mixtral-8x7b", 46_702_792_704, 32 * 6 * 3 * 4096 * 14336),
    ],
)
def test_parameters_are_as_published_and_flops_count_the_active_ones(model, total, unused):
    predicted = plan(f"--model {model} --gpu h100 --seq-len 1 --micro-batch 1")
    assert (predicted["parameters"], predicted["active_parameters"]) == (total, total - unused)
    embedding = {"qwen3-30b-a3b": 151936 * 2048, "mixtral-8x7b": 32000 * 4096}[model]
    assert predicted["model_flops"] == pytest.approx(6 * (total - unused - embedding), rel=2e-3)


@pytest.mark.parametrize(
    "job", [QWEN, f"{QWEN} --micro-batch 1", LONG, LONG.replace("--micro-batch 1", "")]
)
def test_a_layout_that_fits_is_found_and_trains_on_the_same_batch(job):
    first = plan(job)
    assert not first["fits"]
    lines = advice_in(text_of(job))
    for flags, notes in lines:
        changed = plan(f"{job} {flags}")
        assert changed["fits"], flags
        assert changed["job"]["global_batch"] == first["job"]["global_batch"]
        assert f"; {changed['step_seconds']:.2f} s a step" in notes
    wanted = "--context-size" if "llama" in job else "" if job == QWEN else "--expert-size"
    assert any(wanted in flags and "arithmetic" not in notes for flags, notes in lines), lines


def test_the_output_says_that_routing_is_assumed_to_be_even():
    assert "shared out among 8 ranks; routing is assumed to be even" in text_of(
        f"{QWEN} --expert-size 8"
    )
    assert "routing" not in text_of(LLAMA)


def test_a_layout_says_how_much_uneven_routing_it_has_room_for():
    job = f"{QWEN} --expert-size 8 --recompute all"
    tighter = f"{job} --recompute 44"
    most = plan(tighter)["most_expert_load"]
    assert 1 < most < plan(job)["most_expert_load"]
    assert f"up to {most:.1f} times that share fits" in text_of(tighter)
    assert "any routing fits" in text_of(f"{job} --gpu h200")
    assert plan(f"{QWEN} --recompute all")["most_expert_load"] is None


@pytest.mark.parametrize(
    "job",
    [
        QWEN_LONG,
        f"{QWEN} --micro-batch 1",
        f"{QWEN} --expert-size 8",
        f"{QWEN_LONG} --ranks 2 --expert-size 2 --memory 30GiB",
    ],
)
def test_chosen_flags_leave_room_for_twice_the_even_share_and_say_so(job):
    changed = [(plan(f"{job} {flags}"), notes) for flags, notes in advice_in(text_of(job))]
    sharing = [(each, notes) for each, notes in changed if each["job"]["expert_size"] > 1]
    assert sharing
    for each, notes in sharing:
        assert each["most_expert_load"] >= 2
        assert "with twice a rank's even share" in notes


def test_the_fewest_recomputed_layers_leave_room_for_twice_the_even_share():
    job = f"{QWEN} --expert-size 8"
    fewest = plan(job)["fewest_recomputed"]
    loads = [plan(job, "--recompute", count)["most_expert_load"] for count in (fewest - 1, fewest)]
    assert loads[0] < 2 <= loads[1]
    text = text_of(job, "--recompute", fewest)
    assert f"with room for twice a rank's even share of tokens: {fewest}." in text
    assert "fits only" not in text


def test_flags_that_fit_only_with_even_routing_are_told_what_leaves_room():
    job = f"{QWEN} --expert-size 8 --recompute 41"
    text = text_of(job)
    assert "fits only with even routing" in text
    assert "times that share" not in text
    assert f"Use --recompute {plan(job)['fewest_recomputed']} to leave room" in text
    tight = f"{job} --recompute all"
    tight += f" --memory {plan(tight)['total_bytes'] + 1}"
    assert plan(tight)["fits"]
    assert "fits only with even routing" in text_of(tight)
    assert advice_in(text_of(tight))


@pytest.mark.parametrize("job", [QWEN, QWEN_LONG])
def test_the_fastest_flags_come_first(job):
    for part in text_of(job).split("Faster, with more flags"):
        seconds = [float(each) for each in re.findall(r"([\d.]+) s a step", part)]
        assert seconds
        assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        (QWEN, "--state-dtype bf16 --recompute 11"),
        (QWEN_LONG, "--context-size 8 --global-batch 8 --offload optimizer --recompute 10"),
    ],
)
def test_a_clearly_faster_set_is_named_though_it_has_more_flags_than_it_needs(job, flags):
    known = plan(f"{job} {flags}")
    assert known["fits"]
    named = {each: plan(f"{job} {each}") for each, _ in advice_in(text_of(job))}
    assert all(each["fits"] for each in named.values())
    as_exact = [named[each] for each in named if "dtype" in flags or "dtype" not in each]
    assert min(each["step_seconds"] for each in as_exact) <= 1.03 * known["step_seconds"]
    faster = {each["flags"] for each in plan(job)["faster_remedies"]}
    assert faster
    assert faster < named.keys()


def test_muon_is_said_to_shorten_a_step_where_it_has_less_state_to_offload():
    job = f"{QWEN} --recompute all --optimizer muon"
    for flags, word in ((job, "longer"), (f"{job} --offload optimizer", "shorter")):
        assert f"step {abs(plan(flags)['muon_cost']):.1%} {word} than AdamW" in text_of(flags)


def test_the_manuals_commands_fit_and_print_rows_of_its_tables():
    page = (ROOT / "docs" / "experts-and-long-sequences.md").read_text(encoding="utf-8")
    commands = re.findall(r"build/bin/tandem plan (.*)", page.replace("\\\n", ""))
    assert commands
    for command in commands:
        result = plan(command)
        assert result["fits"], command
        recomputed, gib = result["job"]["recompute"], result["total_bytes"] / 2**30
        assert f"| {recomputed} | {gib:.1f} | {result['tokens_per_second'] / 8:,.0f} |" in page


def test_a_token_goes_once_to_each_rank_that_has_any_of_its_experts():
    shared, whole = (plan(f"{QWEN} --expert-size {size}") for size in (8, 1))
    rows = 4 * 4096 * 8 * (1 - math.comb(112, 8) / math.comb(128, 8))
    row_bytes = 4 * 2 * 2048 + 8 * (8 + 4)  # there and back, and so the gradients; the choices
    assert shared["sent_bytes"]["all_to_alls"] == pytest.approx(
        48 * rows * row_bytes * 7 / 8, rel=1e-4
    )
    assert shared["exposed_seconds"] > shared["all_to_all_seconds"] > 0
    assert whole["sent_bytes"]["all_to_alls"] == 0
    experts = 48 * 128 * 3 * 2048 * 768
    saved = whole["sent_bytes"]["reductions"] - shared["sent_bytes"]["reductions"]
    assert saved == pytest.approx(4 * experts * 7 / 8)
    assert shared["computed_flops"] == pytest.approx(whole["computed_flops"])


def test_a_job_that_fits_is_told_a_faster_expert_size():
    job = f"{QWEN} --ranks 16 --seq-len 1024 --micro-batch 1"
    ((flags, _),) = advice_in(text_of(job))
    assert re.fullmatch(r"--expert-size \d+", flags)
    assert plan(f"{job} {flags}")["step_seconds"] < 0.97 * plan(job)["step_seconds"]
    assert not advice_in(text_of(f"{job} {flags}"))


def test_without_grouped_products_each_expert_takes_its_own_launches():
    job = f"{QWEN} --ranks 1 --seq-len 128 --flops 1e20 --memory-bandwidth 1e20"
    assert plan(job, "--gpu", "a100")["step_seconds"] > 10 * plan(job)["step_seconds"]


def test_the_auxiliary_loss_keeps_each_layers_logits():
    job = f"{QWEN} --recompute all"
    kept = plan(job)["peak_bytes"] - plan(job, "--aux-loss", 0)["peak_bytes"]
    assert kept == pytest.approx(47 * 4 * 4096 * 128 * 2, rel=0.05)


def test_split_sequences_share_out_the_activations_and_the_flops():
    whole, split = (plan(f"{LONG} --context-size {size} --global-batch 8") for size in (1, 8))
    activations = [each["memory"]["adamw"]["activations"] for each in (whole, split)]
    assert 1 / 8 < activations[1] / activations[0] < 1.15 / 8
    for key in ("model_flops", "computed_flops"):
        assert split[key] == pytest.approx(whole[key])
    heads = 2 * (32 + 8 + 8 + 32)
    assert split["sent_bytes"]["all_to_alls"] == 32 * 131072 * heads * 128 * 2 * 7 / 8


def test_key_heads_are_repeated_for_more_ranks_than_there_are_of_them():
    sent = plan(f"{LONG} --ranks 32 --context-size 32")["sent_bytes"]["all_to_alls"]
    assert sent == 32 * 4096 * 2 * 4 * 32 * 128 * 2 * 31 / 32


def test_a_sequence_that_no_rank_can_hold_is_split_over_more_ranks():
    job = f"{LONG} --ranks 1 --seq-len 524288"
    flags = next(flags for flags, _ in advice_in(text_of(job)) if "--ranks" in flags)
    assert "--context-size" in flags
    assert plan(f"{job} {flags}")["fits"]


def test_muon_keeps_one_moment_for_each_matrix_of_the_blocks():
    job = f"{LLAMA} --seq-len 8192 --global-batch 64"
    muon, adamw = plan(f"{job} --optimizer muon"), plan(job)
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert muon["memory"]["muon"]["optimizer_state"] == pytest.approx(
        4 * (2 * PARAMETERS_8B - matrices) / 8
    )
    assert muon["muon_cost"] == pytest.approx(muon["step_seconds"] / adamw["step_seconds"] - 1)
    assert muon["model_flops"] == adamw["model_flops"]
    assert "Training with Muon is predicted to fit" in text_of(f"{job} --optimizer muon")


@pytest.mark.parametrize("model", ["llama3-1b", "llama3-8b", "qwen3-30b-a3b"])
def test_muon_adds_at_most_five_percent_to_a_step_of_64k_tokens_a_rank(model):
    job = f"--model {model} --ranks 8 --gpu h100 --seq-len 4096 --micro-batch 2 --global-batch 128"
    assert 0 < plan(f"{job} --optimizer muon")["muon_cost"] <= 0.05


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (f"{QWEN} --expert-size 3", "1, 2, 4 or 8"),
        (f"{QWEN} --expert-size 8 --shard-size 4", "1, 2 or 4"),
        (f"{LLAMA} --expert-size 2", "has no experts"),
        (f"{LLAMA} --aux-loss 0.1", "has none"),
        (f"{LLAMA} --context-size 16", "1, 2, 4 or 8"),
        (f"{LLAMA} --context-size 2 --global-batch 6", "use 4 or 8"),
        (f"{LLAMA} --global-batch 1", "--context-size 8"),
        (f"{LLAMA} --optimizer muon --freeze *_proj", "no trained matrix"),
    ],
)
def test_a_size_or_an_optimizer_that_cannot_apply_is_refused(job, words):
    outcome = run_alone(BIN / "tandem", "plan", *job.split())
    assert (outcome.status, outcome.out) == (1, "")
    assert words in outcome.err


def test_a_trainer_whose_budget_is_too_small_trains_with_the_context_size_that_it_names(tmp_path):
    job = ("--model", "tiny", "--seq-len", 1024, "--global-batch", 2)
    budget = plan("--ranks 2 --recompute all", *job)["peak_bytes"] * 9 // 10

    def train(*flags):
        return run_job(
            *(2, BIN / "tandem-lm", *job, "--device", "cpu", "--steps", 1, "--val-fraction", 0),
            *("--data", write_tokens(tmp_path), "--token-dtype", "u16"),
            *("--memory-budget", budget, *flags),
        )

    flags = re.search(r"  (--context-size 2.*?)  \(", (failed := train()).err)
    assert flags, failed.err
    outcome = train(*flags[1].split())
    assert outcome.status == 0, outcome.err
