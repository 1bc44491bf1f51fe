"""The paper's LeNet in PyTorch with the public ivon-opt package, as a peer to time against."""

import math
from collections.abc import Callable
from functools import partial

import ivon
import numpy as np
import torch
from torch import nn
from torch.nn import functional

BATCH_SIZE = 50
MEAN, STD = 0.0031, 0.035


def build_lenet(tuned: bool) -> nn.Module:
    """Return the paper's LeNet."""
    layers: list[nn.Module] = []
    for channels_in, channels_out in (1, 6), (6, 16), (16, 26), (26, 32):
        # Pooling before the ReLU gives the same result for a quarter of the ReLU's work.
        after = [nn.MaxPool2d(2), nn.ReLU(inplace=True)] if tuned else [nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(channels_in, channels_out, 5, padding=1), *after]
    head = [nn.Flatten(), nn.Linear(1568, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2)]
    return nn.Sequential(*layers, *head)


def rotate_images(images: torch.Tensor) -> torch.Tensor:
    """Return each image rotated by a random angle."""
    angle = torch.rand(len(images), 1, 1, device=images.device) * 2 * math.pi
    x = (torch.arange(150, device=images.device) - 74.5) / 75
    y = x[:, None]
    grid = torch.stack([angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y], -1)
    return functional.grid_sample(images, grid, align_corners=False)


class Peer:
    """The same three tasks as bnnrg's contender.

    ``tuned`` is channels-last with batched rotation, and on a GPU also CUDA graphs and cuDNN's autotuner.
    ``compiled`` is "", "forward" or "all". ``allow_tf32`` applies on a GPU.
    """

    def __init__(
        self,
        data: dict[str, tuple[np.ndarray, np.ndarray]],
        tuned: bool,
        compiled: str,
        allow_tf32: bool = True,
    ) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tuned = tuned
        torch.set_flush_denormal(tuned)
        if self.device == "cuda":
            torch.backends.cudnn.benchmark = tuned
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allow_tf32
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.data = {
            split: (
                torch.tensor(images[:, None] / np.float32(255)).to(self.device),
                torch.tensor(labels).long().to(self.device),
            )
            for split, (images, labels) in data.items()
        }
        self.network = build_lenet(tuned).to(self.device, memory_format=self.layout)
        self.forward: Callable = torch.compile(self.network, dynamic=False) if compiled else self.network
        self.trainable: Callable = self.forward if compiled == "all" else self.network
        self.rotate: Callable = torch.compile(rotate_images, dynamic=False) if compiled else rotate_images
        self.optimiser = ivon.IVON(self.network.parameters(), lr=0.2, ess=5840, hess_init=0.5, beta2=1 - 1e-6)
        self.train_inputs = self._prepare_inputs(self.data["train"][0], rotate=False)
        self.test_inputs = self._prepare_inputs(self.data["test"][0], rotate=False)
        self.graphs: dict[Callable, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self.stream = torch.cuda.Stream() if self.device == "cuda" else None

    def train_epochs(self, count: int) -> None:
        """Train for ``count`` epochs, and validate after each."""
        self._repeat_task(self._train_epoch, count)

    def predict_test_set(self, draws: int) -> None:
        """Compute the test set's probabilities from ``draws`` draws."""
        self._repeat_task(self._predict_draw, draws)

    def compute_gradients(self, count: int) -> None:
        """Compute ``count`` gradients of the log posterior on all the training images."""
        self._repeat_task(self._compute_gradient, count)

    def _repeat_task(self, task: Callable[[], torch.Tensor], count: int) -> None:
        call = partial(self._replay_graph, task) if self.tuned and self.device == "cuda" else task
        torch.stack([call() for _ in range(count)]).mean(0).cpu()

    def _replay_graph(self, task: Callable[[], torch.Tensor]) -> torch.Tensor:
        # ivon-opt replaces its state tensors, so each replay does the same work from the same state.
        if task not in self.graphs:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                for _ in range(2):
                    task()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self.stream):
                self.graphs[task] = graph, task()
        graph, result = self.graphs[task]
        graph.replay()
        return result.clone()

    def _train_epoch(self) -> torch.Tensor:
        images, labels = self.data["train"]
        for rows in torch.rand(len(labels), device=self.device).argsort().split(BATCH_SIZE):
            inputs = self._prepare_inputs(images[rows], rotate=True)
            with self.optimiser.sampled_params(train=True):
                self.optimiser.zero_grad()
                functional.cross_entropy(self.trainable(inputs), labels[rows]).backward()
            self.optimiser.step()
        images, labels = self.data["validation"]
        with torch.no_grad(), self.optimiser.sampled_params():
            logits = [
                self.forward(self._prepare_inputs(batch, rotate=True)) for batch in self._split_rows(images)
            ]
            return functional.cross_entropy(torch.cat(logits), labels)

    def _predict_draw(self) -> torch.Tensor:
        with torch.no_grad(), self.optimiser.sampled_params():
            return self.forward(self.test_inputs).softmax(-1)

    def _compute_gradient(self) -> torch.Tensor:
        self.optimiser.zero_grad()
        for inputs, labels in zip(
            self._split_rows(self.train_inputs), self._split_rows(self.data["train"][1]), strict=True
        ):
            functional.cross_entropy(self.trainable(inputs), labels, reduction="sum").backward()
        prior = torch.stack([(weights**2).sum() for weights in self.network.parameters()]).sum()
        (prior / (2 * 0.1**2)).backward()
        return next(self.network.parameters()).grad

    def _split_rows(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A CPU is fastest on batches that fit its cache, and a GPU on one large batch."""
        return rows.split(BATCH_SIZE if self.device == "cpu" else len(rows))

    def _prepare_inputs(self, images: torch.Tensor, rotate: bool) -> torch.Tensor:
        if rotate:
            images = (
                self.rotate(images) if self.tuned else torch.cat(list(map(rotate_images, images.split(1))))
            )
        return ((images - MEAN) / STD).contiguous(memory_format=self.layout)
