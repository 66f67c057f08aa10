"""Reads the public data sets."""

import gzip

import numpy as np
import torch
from PIL import Image

VOID, PEDESTRIAN, BICYCLIST = 11, 9, 10
CAMVID_SIZE = 128, 96
DIGITS = (
    "holds MNIST/ and notMNIST/ in MNIST's gzipped IDX files, or mnist_12k.npz (train_x, train_y, test_x, "
    "test_y) and notmnist_2k.npz (x)"
)


def pixels(array):
    """Channels first, in [-1, 1]."""
    x = torch.tensor(array).float() / 127.5 - 1
    return x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2).contiguous()


def camvid(folder, part):
    def read(name, resampling):
        paths = sorted((folder / name).glob("*.png"))
        return np.stack([Image.open(path).resize(CAMVID_SIZE, resampling) for path in paths])

    return pixels(read(part, Image.BOX)), torch.tensor(read(f"{part}annot", Image.NEAREST)).long()


def digits(folder):
    """10,000 training digits and their labels, 2,000 test digits and theirs, and 2,000 letters."""
    if (folder / "MNIST").is_dir():
        names = [
            f"MNIST/{part}-{kind}" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
        ]
        arrays = [_idx(folder / f"{name}-ubyte.gz") for name in (*names, "notMNIST/t10k-images-idx3")]
    else:
        mnist = np.load(folder / "mnist_12k.npz")
        arrays = [mnist[key] for key in ("train_x", "train_y", "test_x", "test_y")]
        arrays.append(np.load(folder / "notmnist_2k.npz")["x"])
    kept = [array[:count] for array, count in zip(arrays, (10_000, 10_000, 2000, 2000, 2000), strict=True)]
    return [torch.tensor(array).long() if array.ndim == 1 else pixels(array) for array in kept]


def _idx(path):
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


class Uci:
    """One regression set in the layout of github.com/yaringal/DropoutUncertaintyExps."""

    def __init__(self, folder, most_splits=None):
        def read(name):
            return torch.tensor(np.loadtxt(folder / "data" / f"{name}.txt"))

        table, splits = read("data"), range(int(read("n_splits")))[:most_splits]
        self.name, self.hidden = folder.name, int(read("n_hidden"))
        self.rates, self.precisions = read("dropout_rates").float(), read("tau_values").float()
        self.x, self.y = table[:, read("index_features").long()], table[:, int(read("index_target"))]
        self.train, self.test = (
            torch.stack([read(f"index_{part}_{split}").long() for split in splits])
            for part in ("train", "test")
        )

    def standardised(self, rows, by):
        """Features and targets (splits, rows, …) in the units of the rows `by`; and the target's unit."""

        def scaled(table):
            std, mean = torch.std_mean(table[by], 1, keepdim=True)
            # Naval has constant columns.
            return ((table[rows] - mean) / std.masked_fill(std < 1e-9, 1)).float(), std.float()

        (x, _), (y, unit) = scaled(self.x), scaled(self.y)
        return x, y, unit
