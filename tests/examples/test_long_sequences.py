"""Split sequences in tandem-lm against transformers, alone and with experts."""

import pytest
from conftest import full, run_job
from sequence_reference import LENGTH, MIXTRAL, QWEN, SIZES, Reference
from test_families import ORIGINAL, longrope

WINDOWED = SIZES | {"model_type": "mistral", "sliding_window": 7}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """Each is made when it is first asked for."""
    settings = {
        "llama": (SIZES | {"model_type": "llama", "hidden_size": 36}, False),
        "windowed chats": (WINDOWED, True),
        "five heads": (WINDOWED | {"num_attention_heads": 5, "num_key_value_heads": 1}, True),
        # A part is shorter than the length from which the long factors apply.
        "longrope": (WINDOWED | {"rope_scaling": longrope(4) | {ORIGINAL: LENGTH - 1}}, False),
        "qwen": (QWEN, False),
        "mixtral chats": (MIXTRAL, True),
    }
    made = {}

    def reference(name):
        if name not in made:
            made[name] = Reference(tmp_path_factory.mktemp("reference"), *settings[name])
        return made[name]

    return reference


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("llama", 2, "--context-size 2 --micro-batch 5"),
        ("windowed chats", 3, "--context-size 3 --micro-batch 2 --recompute 2"),
        ("mixtral chats", 4, "--context-size 2 --expert-size 2 --micro-batch 2"),
        full("llama", 4, "--context-size 4 --plain-layers"),
        full("llama", 4, "--context-size 2 --shard-size 2 --accumulate-by layer --micro-batch 2"),
        full("llama", 6, "--context-size 6 --shard-embeddings on"),
        full("windowed chats", 4, "--context-size 4 --no-packing"),
        full("windowed chats", 6, "--context-size 2 --memory-budget 1G"),
        full("five heads", 5, "--context-size 5"),
        full("longrope", 2, "--context-size 2"),
        full("qwen", 2, "--context-size 2"),
        full("qwen", 4, "--context-size 4 --expert-size 2 --recompute all"),
        full("qwen", 6, "--context-size 3 --expert-size 2 --offload optimizer"),
        full("mixtral chats", 3, "--context-size 3 --expert-size 3 --no-packing"),
        full("mixtral chats", 6, "--context-size 2 --expert-size 3 --plain-layers"),
        full("mixtral chats", 6, "--context-size 6 --expert-size 6"),
    ],
)
def test_any_split_follows_transformers(references, train, name, ranks, flags):
    reference = references(name)
    reference.check(train(ranks, *reference.flags, *flags.split()))


@pytest.mark.parametrize(
    ("name", "ranks", "size", "message"),
    [("llama", 3, 2, "use 1 or 3, or run on a multiple of 2 ranks"), full("llama", 5, 5, "use 1")],
)
def test_a_size_that_does_not_divide_is_refused(references, name, ranks, size, message):
    flags = (*references(name).flags, "--device", "cpu", "--context-size", size)
    outcome = run_job(ranks, "tandem-lm", *flags)
    assert outcome.status != 0
    assert message in outcome.err
