"""Sparse models in tandem-lm against transformers, with their experts shared out in every way."""

import pytest
from conftest import full, read_metrics, run_job
from sequence_reference import MIXTRAL, QWEN, STEPS, Reference


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("qwen"), QWEN)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("mixtral"), MIXTRAL, conversations=True)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ""),
        (3, "--expert-size 3 --micro-batch 3 --recompute 2"),
        (4, "--expert-size 2 --micro-batch 2 --accumulate-by layer"),
        full(1, "--plain-layers --micro-batch 5"),
        full(2, ""),
        full(2, "--expert-size 2 --offload optimizer"),
        full(2, "--expert-size 2 --plain-layers --shard-embeddings on"),
        full(4, "--expert-size 4 --memory-budget 1G"),
        full(4, "--expert-size 2 --shard-size 2 --offload optimizer"),
        full(6, "--expert-size 2 --recompute all"),
        full(6, "--expert-size 3 --weight-buffers 3"),
        full(6, "--expert-size 6 --micro-batch 1"),
    ],
)
def test_qwen3_moe_follows_transformers(qwen, train, ranks, flags):
    qwen.check(train(ranks, *qwen.flags, *flags.split()))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--expert-size 2 --micro-batch 2"),
        (1, "--no-packing"),
        full(3, "--expert-size 3 --no-packing --micro-batch 3 --plain-layers"),
        full(5, ""),
        full(6, "--expert-size 6"),
    ],
)
def test_mixtral_on_conversations_follows_transformers(mixtral, train, ranks, flags):
    mixtral.check(train(ranks, *mixtral.flags, *flags.split()))


@pytest.mark.parametrize("aux_loss", [0, full(1.5)])
def test_the_auxiliary_loss_can_be_set_and_turned_off(qwen, tmp_path, train, aux_loss):
    reference = Reference(tmp_path, QWEN, aux_loss=aux_loss)
    assert abs(reference.lines[0]["grad_norm"] - qwen.lines[0]["grad_norm"]) > 1e-3
    reference.check(train(2, *reference.flags, "--expert-size", 2))


@pytest.mark.full
def test_dense_layers_between_sparse_ones_and_five_ranks(tmp_path, train):
    settings = QWEN | {"num_experts": 15, "norm_topk_prob": False, "moe_intermediate_size": 13}
    settings |= {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    reference = Reference(tmp_path, settings, conversations=True)
    reference.check(train(5, *reference.flags, "--expert-size", 5))


def test_all_tokens_on_one_expert_leave_the_other_ranks_without_any(tmp_path, train):
    def favour_the_last_expert(model):
        model.model.embed_tokens.weight[:, 0] = 3
        for layer in model.model.layers:
            layer.mlp.gate.weight[-1, 0] = 0.7

    settings = QWEN | {"num_experts_per_tok": 1, "norm_topk_prob": False}
    reference = Reference(tmp_path, settings, edit=favour_the_last_expert)
    assert [line["expert_load_max"] for line in reference.lines[:2]] == [QWEN["num_experts"]] * 2
    reference.check(train(3, *reference.flags, "--expert-size", 3))


def test_a_run_goes_on_with_another_expert_size_at_each_step(qwen, tmp_path):
    layouts = [(2, 2), (1, 1), (4, 2), (3, 3)]
    assert len(layouts) == STEPS
    flags = [*qwen.flags, "--device", "cpu", "--out", tmp_path]
    for step, (ranks, size) in enumerate(layouts, 1):
        flags[flags.index("--steps") + 1] = step
        outcome = run_job(ranks, "tandem-lm", *flags, "--expert-size", size)
        assert outcome.status == 0, outcome.err
    qwen.check(read_metrics(tmp_path))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--expert-size 2 --context-size 2"),
        full(1, "--recompute all"),
        full(4, "--expert-size 2 --offload optimizer"),
    ],
)
def test_our_kernels_on_an_emulated_gpu_follow_transformers(qwen, tmp_path, ranks, flags):
    more = ("--device", "cuda", "--dtype", "fp32", "--out", tmp_path, *flags.split())
    outcome = run_job(ranks, "tandem-lm-emulated", *qwen.flags, *more)
    assert (outcome.status, outcome.err) == (0, "")
    qwen.check(read_metrics(tmp_path))


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (3, "--expert-size 2", "use 1 or 3, or run on a multiple of 2 ranks"),
        (4, "--expert-size 4", "use 1 or 2\n"),  # no number of ranks would help
        (
            4,
            "--context-size 2 --global-batch 3 --no-packing",
            "2 of the 4 ranks, which leaves 2 groups to share the batch; use 2 or 4",
        ),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(mixtral, ranks, flags, message):
    outcome = run_job(ranks, "tandem-lm", "--device", "cpu", *mixtral.flags, *flags.split())
    assert outcome.status != 0
    assert message in outcome.err
