"""usage: loader_pytorch.py pillow|decode_jpeg|memmap JOB. PyTorch's DataLoader as a peer."""

import sys
import time
from typing import Any

import numpy as np
import torch
from loader_job import Epoch, Job, cpu_seconds, serve
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import datasets, io, transforms
from torchvision.transforms import v2


class Tokens(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, job: Job) -> None:
        self.tokens = np.memmap(job.path, np.uint16, "r").view(np.ndarray)
        self.length = job.seq_len

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = index * self.length
        window = torch.from_numpy(self.tokens[start : start + self.length + 1].astype(np.int64))
        return window[:-1], window[1:]


def decode_jpeg(path: str) -> Any:
    return io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)


def images(job: Job, with_pillow: bool) -> Any:
    family = transforms if with_pillow else v2
    steps = [family.RandomResizedCrop(job.crop)] if job.crop else []
    steps += [
        family.RandomHorizontalFlip(),
        transforms.ToTensor() if with_pillow else v2.ToDtype(torch.float32, scale=True),
        family.Normalize(job.mean, job.std, inplace=True),
    ]
    loader = datasets.folder.pil_loader if with_pillow else decode_jpeg
    folder = datasets.ImageFolder(job.path, family.Compose(steps), loader=loader)
    if not job.labels:
        return folder
    return Subset(folder, [i for i, label in enumerate(folder.targets) if label in job.labels])


def make_epoch(job: Job, batch: int, workers: int) -> Epoch:
    loader = DataLoader(
        Tokens(job) if job.seq_len else images(job, sys.argv[1] == "pillow"),
        batch,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    # Starts the workers, and waits until they have read ahead, so that this is not timed.
    next(iter(loader))
    before = 0.0
    while cpu_seconds() - before > 0.02:
        before = cpu_seconds()
        time.sleep(0.1)
    return lambda: (inputs for inputs, _ in loader)


if __name__ == "__main__":
    serve(make_epoch)
