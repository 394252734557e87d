"""The model, the data and the training runs of `experiment.py`.

The model is a ResNet-18 of any width. A run may have a constant bias added to its gradients, and it
records the signals that the detectors follow.
"""

import copy
import gzip
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import stuckat
from stuckat.detect.statistics.signals import grad_norm, moment_max, moment_mean

START, STOP = 200, 300  # The bias begins at step START, and lasts until the run ends at STOP.
BATCH = 32
SIGNALS = ("moment_mean", "moment_max", "grad_norm", "loss")
Curves = NDArray[np.float64]  # A run's value of each of SIGNALS, with the shape (steps, signals).


def read_images(folder: Path) -> tuple[Tensor, Tensor]:
    """Return a data set's training images, normalised and at half their size, and their labels.

    Args:
        folder: Holds the files of Fashion-MNIST, or of CIFAR-10's binary version.
    """
    if batches := sorted(folder.glob("data_batch_?.bin")):
        records = np.concatenate([np.fromfile(path, np.uint8) for path in batches])
        records = records.reshape(-1, 1 + 3 * 32 * 32)
        pixels, labels = records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]
    elif (folder / "train-images-idx3-ubyte.gz").exists():
        pixels, labels = (
            np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
            for name, header in [
                ("train-images-idx3-ubyte.gz", 16),
                ("train-labels-idx1-ubyte.gz", 8),
            ]
        )
        pixels = pixels.reshape(-1, 1, 28, 28)
    else:
        raise SystemExit(
            f"{folder} holds neither Fashion-MNIST (`apt install dataset-fashion-mnist`) nor "
            "CIFAR-10's binary version (data_batch_1.bin and so on); give --data"
        )
    images = nn.functional.avg_pool2d(torch.tensor(pixels).float(), 2)
    return (images - images.mean()) / images.std(), torch.tensor(labels).long()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """A residual block: two 3x3 convolutions, with a shortcut around them."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def resnet18(channels: int, width: int) -> nn.Module:
    """Build a ResNet-18 for small images, with ten classes.

    As in the original, the first convolution has a stride of 2. The original's pooling layer after
    that convolution is left out.

    Args:
        channels: The number of channels in an image.
        width: The number of channels in the first stage, which is 64 in the original.
    """
    layers, inputs = [_convolution(channels, width, 3, 2), nn.ReLU()], width
    for stage in range(4):
        outputs = width << stage
        layers += [Block(inputs, outputs, 2 if stage else 1), Block(outputs, outputs, 1)]
        inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def _train(
    model: nn.Module, optimizer: torch.optim.Adam, data: tuple[Tensor, Tensor], batches: Tensor
) -> Curves:
    """Train for one step on each row of image indices in `batches`, and record the signals."""
    images, labels = data
    rows = []
    for batch in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        torch.autograd.backward(loss)
        optimizer.step()
        signals = (signal([optimizer]) for signal in (moment_mean, moment_max, grad_norm))
        rows.append([*signals, loss.item()])
    return np.array(rows)


def runs(
    data: tuple[Tensor, Tensor], width: int, seed: int, biases: Sequence[float]
) -> Iterator[Curves]:
    """Train one run for each bias, and yield its signals.

    The steps before `START` are the same in all of these runs, so they are trained only once.

    Args:
        data: The images and labels from `read_images`.
        width: The network's width.
        seed: Chooses the first weights and the batches.
        biases: The constants to add to the gradients. A bias of 0 gives a clean run.
    """
    torch.manual_seed(seed)
    model = resnet18(data[0].shape[1], width)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    batches = torch.randperm(len(data[0]))[: STOP * BATCH].view(STOP, BATCH)
    before = _train(model, optimizer, data, batches[:START])
    for bias in biases:
        model_copy, optimizer_copy = copy.deepcopy((model, optimizer))
        fault = stuckat.GradientBias(bias)
        with (
            stuckat.inject(
                model_copy, fault, optimizer=optimizer_copy, first_step=START, start=START
            )
            if bias
            else nullcontext()
        ):
            after = _train(model_copy, optimizer_copy, data, batches[START:])
            yield np.concatenate([before, after])
