"""Repeats a stored `cnn` run in PyTorch, from the same files, splits, settings and methods.

It has the methods simple, spl, robust_spl and spcl2, under either recipe, in channels-last layout
with fused AdamW. All folds share one compilation. On a GPU the cohort stays on the device, and a
whole step is one CUDA graph. It checks no input, and stores nothing.

Usage: torch_study.py SCANS RUN eager|compiled float32|bfloat16 [PROCESS_COUNT]

Several processes share the jobs and the cores, as brainpace's workers do.
"""

import json
import math
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy, interpolate, one_hot, pad
from torch_peer import DEVICE, augment_batch, build_network

from brainpace.runtime.allocator import reuse_freed_memory

BATCH_SIZE, CLASS_COUNT = 16, 3


def read_volume(path, shape):
    """Return a scan resampled to `shape` and scaled to [0, 1]."""
    voxels = torch.from_numpy(nib.load(path).get_fdata(dtype=np.float32).T.copy())
    volume = interpolate(voxels[None, None].to(DEVICE), shape, mode="trilinear")[0, 0]
    return (volume - volume.min()) / (volume.max() - volume.min())


def capture_graph(function, *buffers):
    """Return `function` as a CUDA graph that reads `buffers`, or on a CPU unchanged."""
    if DEVICE != "cuda":
        return function
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(*buffers)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        function(*buffers)

    def replay(*arguments):
        for buffer, argument in zip(buffers, arguments, strict=True):
            buffer.copy_(argument)
        graph.replay()

    return replay


class Trainer:
    """One network and its steps, which write each scan's latest logits into `self.logits`."""

    def __init__(self, volumes, labels, config, is_compiled, is_bfloat16):
        self.volumes, self.labels, self.config = volumes, labels, config
        self.padded_volumes = pad(volumes, (1,) * 6) if config.augment else None
        self.has_fixed_shape = is_compiled or DEVICE == "cuda"
        self.autocast = partial(torch.autocast, DEVICE, torch.bfloat16, is_bfloat16, False)
        self.build_network = partial(build_network, volumes.shape[1:], config)
        self.network = self.build_network()
        self.forward = torch.compile(self.network, dynamic=False) if is_compiled else self.network
        self.augment = torch.compile(augment_batch) if DEVICE == "cuda" else augment_batch
        self.dense = self.network[-3].weight
        self.dense_scale = min(1, 256 / self.dense.shape[1]) if config.scale_dense_updates else 1
        others = [p for p in self.network.parameters() if p is not self.dense]
        groups = [
            {"params": params, "lr": torch.zeros((), device=DEVICE)}
            for params in (others, [self.dense])
        ]
        self.optimizer = torch.optim.AdamW(
            groups, weight_decay=config.weight_decay, fused=True, capturable=DEVICE == "cuda"
        )
        self.logits = torch.zeros(len(labels), CLASS_COUNT, device=DEVICE)
        indices = torch.arange(BATCH_SIZE, device=DEVICE) % len(labels)
        weights, flag = torch.ones(BATCH_SIZE, device=DEVICE), torch.tensor(False, device=DEVICE)
        self.run_train_step = capture_graph(self._train_step, indices, weights, weights[0].clone())
        self.run_inference_step = capture_graph(self._inference_step, indices, flag)

    def _compute_batch_logits(self, indices, batch):
        with self.autocast():
            logits = self.forward(batch[:, None].to(memory_format=torch.channels_last_3d)).float()
        self.logits.index_copy_(0, indices, logits.detach())
        return logits

    def _train_step(self, indices, weights, rate):
        self.network.train()
        self.optimizer.zero_grad()
        for group, scale in zip(self.optimizer.param_groups, (1, self.dense_scale), strict=True):
            group["lr"].copy_(scale * rate)
        if self.config.augment:
            batch = self.augment(self.padded_volumes, indices)
        else:
            batch = self.volumes[indices]
        logits = self._compute_batch_logits(indices, batch)
        (weights * cross_entropy(logits, self.labels[indices], reduction="none")).mean().backward()
        self.optimizer.step()

    @torch.no_grad()
    def _inference_step(self, indices, is_mirrored):
        self.network.eval()
        batch = self.volumes[indices]
        if DEVICE == "cuda" or is_mirrored:
            batch = torch.where(is_mirrored, batch.flip(-1), batch)
        self._compute_batch_logits(indices, batch)

    def _split_into_batches(self, indices):
        """Where the shape is fixed, the last batch is filled by repetition."""
        count = len(indices) + -len(indices) % BATCH_SIZE * self.has_fixed_shape
        return indices[torch.arange(count, device=DEVICE) % len(indices)].split(BATCH_SIZE)

    def compute_logits(self, indices, is_mirrored=False):
        """Return the logits of the scans at `indices`, shape (n, CLASS_COUNT)."""
        flag = torch.tensor(is_mirrored, device=DEVICE)
        for batch in self._split_into_batches(indices):
            self.run_inference_step(batch, flag)
        return self.logits[indices]

    def _train_epoch(self, pool, draw_count, weights, epoch):
        passes = [pool[torch.randperm(len(pool))] for _ in range(-(-draw_count // len(pool)))]
        batches = self._split_into_batches(torch.cat(passes)[:draw_count])
        progress = (epoch + (torch.arange(len(batches)) + 0.5) / len(batches)) / self.config.epochs
        factors = torch.minimum(10 * progress, (1 + (math.pi * (progress - 0.1) / 0.9).cos()) / 2)
        if self.config.schedule == "constant":
            factors = torch.ones_like(factors)
        rates = (self.config.learning_rate * factors).to(DEVICE)
        for batch, rate in zip(batches, rates, strict=True):
            self.run_train_step(batch, weights[batch], rate)

    def fit(self, method, train, validation):
        """Train from new weights. With `validation` scans, keep the best epoch's."""
        self.network.load_state_dict(self.build_network().state_dict())
        self.dense.data *= self.dense_scale
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        labels, best = self.labels[train], (math.inf, None)
        class_weights = len(train) / CLASS_COUNT / torch.bincount(labels)
        curriculum = CURRICULA[method](self, train, labels)
        for epoch, included in zip(range(self.config.epochs), curriculum, strict=False):
            weights = torch.zeros(len(self.labels), device=DEVICE)
            weights[train] = class_weights[labels] * included
            pool = train if method == "robust_spl" else train[included]
            draw_count = len(train if self.config.budget == "steps" else pool)
            self._train_epoch(pool, draw_count, weights, epoch)
            if len(validation):
                logits = self.compute_logits(validation)
                loss = cross_entropy(logits, self.labels[validation], class_weights).item()
                if loss < best[0] and included.all():
                    best = loss, {k: v.clone() for k, v in self.network.state_dict().items()}
        if best[1]:
            self.network.load_state_dict(best[1])


# Each curriculum yields the mask of the included training scans before each epoch.
def generate_simple_masks(trainer, train, labels):
    """Include every scan."""
    while True:
        yield torch.ones_like(labels, dtype=bool)


def generate_spl_masks(trainer, train, labels):
    """Raise a loss threshold from the first median to the maximum."""
    paced_epochs, median = 0.75 * trainer.config.epochs, None
    yield torch.ones_like(labels, dtype=bool)
    for epoch in range(1, math.ceil(paced_epochs)):
        losses = cross_entropy(trainer.compute_logits(train), labels, reduction="none")
        median = median or losses.median()
        threshold = median * (losses.max() / median) ** (epoch / paced_epochs)
        yield losses <= torch.maximum(threshold, losses.min())
    yield from generate_simple_masks(trainer, train, labels)


def generate_spcl2_masks(trainer, train, labels):
    """Include a growing fraction, by the prior times all past losses."""
    paced_epochs = 0.75 * trainer.config.epochs
    log_gamma = torch.where(labels == 1, 0.99, 0.33).log()
    for epoch in range(math.ceil(paced_epochs)):
        if epoch:
            losses = cross_entropy(trainer.compute_logits(train), labels, reduction="none")
            log_gamma += (losses / losses.max()).clamp(1e-6).log()
        count = max(2, math.ceil(0.02 ** (1 - epoch / paced_epochs) * len(train)))
        yield log_gamma.argsort().argsort() < count
    yield from generate_simple_masks(trainer, train, labels)


def generate_robust_masks(trainer, train, labels):
    """Exclude the scans with a low margin. Visits are not pooled, which costs no time."""
    average, membership = 0, one_hot(labels, CLASS_COUNT).bool()
    yield torch.ones_like(labels, dtype=bool)
    for epoch in range(1, trainer.config.epochs):
        average = 0.7 * average + trainer.logits[train].softmax(1)
        scores = (average * membership.sum(0) / (average * membership).sum(0)).log()
        margins = scores[membership] - scores.masked_fill(membership, -math.inf).amax(1)
        yield (margins > -0.25) | (epoch < 0.2 * trainer.config.epochs)


CURRICULA = {
    "simple": generate_simple_masks,
    "spl": generate_spl_masks,
    "spcl2": generate_spcl2_masks,
    "robust_spl": generate_robust_masks,
}


def repeat_run(scans_directory, run_directory, is_compiled, is_bfloat16, process_count, index):
    """Print the mean test accuracy of one process's jobs, and the time after reading."""
    reuse_freed_memory()  # PyTorch gains from it too.
    torch.set_num_threads(max(torch.get_num_threads() // process_count, 1))
    metadata = json.loads((run_directory / "run.json").read_text())
    config = SimpleNamespace(**metadata["settings"])
    cohort = pd.read_csv(run_directory / "cohort.csv").reset_index(names="scan_index")
    paths = [scans_directory / name for name in cohort["file"]]
    with ThreadPoolExecutor() as pool:
        volumes = torch.stack(list(pool.map(partial(read_volume, shape=config.shape), paths)))
    labels = torch.tensor(pd.factorize(cohort["label"], sort=True)[0], device=DEVICE)
    accuracies, start_time = [], time.perf_counter()
    trainer = Trainer(volumes, labels, config, is_compiled, is_bfloat16)
    splits = pd.read_csv(run_directory / "splits.csv").merge(cohort)
    for job in pd.read_csv(run_directory / "metrics.csv")[index::process_count].itertuples():
        rows = splits[splits["fold"] == job.fold]
        train, validation, test = (
            torch.tensor(rows["scan_index"][rows["role"] == role].to_numpy(), device=DEVICE)
            for role in ("train", "validation", "test")
        )
        trainer.fit(job.method, train, validation)
        views = (False, True)[: 1 + config.flip]
        probabilities = sum(trainer.compute_logits(test, view).softmax(1) for view in views)
        accuracies.append((probabilities.argmax(1) == labels[test]).float().mean().item())
    print(np.mean(accuracies), time.perf_counter() - start_time)


if __name__ == "__main__":
    scans, run, variant, precision, count = [*sys.argv[1:], 1][:5]
    options = variant == "compiled", precision == "bfloat16", int(count)
    run_share = partial(repeat_run, Path(scans), Path(run), *options)
    if int(count) == 1:
        run_share(0)
    else:
        with ProcessPoolExecutor(int(count), multiprocessing.get_context("fork")) as pool:
            list(pool.map(run_share, range(int(count))))
