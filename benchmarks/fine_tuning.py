"""A trial of LoRA on conversations. All runs start from one base and one adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cluster import HERE
from conversations import ConversationTrial
from random_weights import write_random_weights
from trial import OURS, Flags, Trial

RANK = 16


@dataclass(frozen=True)
class FineTuningTrial(ConversationTrial):
    prompt_share: float = 0.3
    # It holds "base" and "adapter".
    start: Path = Path()

    def describe(self) -> str:
        return (
            f"{self.model.stem} with LoRA of rank {RANK}, {self.sequences} conversations of "
            f"{min(self.lengths())} to {max(self.lengths())} tokens per rank, "
            f"{self.tokens_per_step():.0f} tokens a step"
        )

    def prepare(self, system: str, folder: Path) -> Flags:
        flags = super().prepare(system, folder) | {"--model": self.start / "base"}
        if system in OURS:
            return flags | {"--lora-rank": RANK, "--lora-alpha": 2 * RANK, "--weight-decay": 0}
        return flags | {"--adapter": self.start / "adapter"}

    def peer(self) -> Path:
        return HERE / "peer_peft.py"


@contextmanager
def fine_tuning(trial: Trial) -> Iterator[FineTuningTrial]:
    """The fine-tuning trial with the settings of `trial`."""
    with trial.cluster.shared_folder() as folder:
        tuning = FineTuningTrial(**vars(trial), start=Path(folder))
        write_random_weights(trial.model, tuning.start / "base")
        # B starts at 0, so the first step leaves A as Tandem draws it. The peers take it from here.
        brief = replace(tuning, sequences=1, length=8, warm_up_steps=0, steps=1)
        brief.metrics_of("tandem", "--export-adapter", tuning.start / "adapter")
        yield tuning
