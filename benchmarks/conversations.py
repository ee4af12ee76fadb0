"""A trial on conversations of uneven length."""

import array
import itertools
import json
import math
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from trial import Flags, Trial

# Of the logarithm of the lengths. One conversation in ten is then over twice the mean, and one in
# three under half of it.
SPREAD = 0.8


def write_vectors(path: Path, vectors: dict[str, tuple[str, "array.array[int]"]]) -> None:
    """As a safetensors file, from each one's dtype and values."""
    header, start = {}, 0
    for name, (dtype, values) in vectors.items():
        end = start + len(values) * values.itemsize
        header[name] = {"dtype": dtype, "shape": [len(values)], "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    content = b"".join(values.tobytes() for _, values in vectors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)


@dataclass(frozen=True)
class ConversationTrial(Trial):
    """`sequences` counts conversations, and `length` is their mean."""

    # The first part of each conversation, whose targets do not count.
    prompt_share: float = 0

    def lengths(self) -> list[int]:
        """Even quantiles of a log-normal distribution, so that a short run is typical too."""
        count = self.count_samples()
        logarithms = statistics.NormalDist(0, SPREAD)
        sizes = [math.exp(logarithms.inv_cdf((i + 0.5) / count)) for i in range(count)]
        scale = self.length / statistics.mean(sizes)
        random.Random(0).shuffle(sizes)
        return [max(1, round(scale * size)) for size in sizes]

    def tokens_per_step(self) -> float:
        timed = self.lengths()[self.warm_up_steps * self.ranks * self.sequences :]
        return sum(timed) / self.steps

    def typical_ms(self, steps_ms: list[float]) -> float:
        """The steps differ in size, so each one counts."""
        return statistics.mean(steps_ms)

    def prepare(self, system: str, folder: Path) -> Flags:
        lengths = self.lengths()
        # A conversation's last token is only a target.
        offsets = [0, *itertools.accumulate(length + 1 for length in lengths)]
        mask = [i > self.prompt_share * length for length in lengths for i in range(length + 1)]
        shard = folder / "chats" / "chat_00000.safetensors"
        shard.parent.mkdir()
        vectors = {
            "offsets": ("I64", array.array("q", offsets)),
            "tokens": ("U16", array.array("H", self.draw_tokens(offsets[-1]))),
            "mask": ("U8", array.array("B", mask)),
        }
        write_vectors(shard, vectors)
        return {"--model": self.model, "--data": shard, "--seq-len": max(lengths)}
