"""Saliency maps of the patient class: Grad-CAM and occlusion.

Both compare the mean held-out scan of that class with the mean of the other held-out scans. In a
regression, they compare the held-out scans above the median target with the others.
"""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import nibabel as nib
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from scipy import ndimage

from brainpace.data.labels import find_class_index, find_control_class
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays, open_atomic, write_arrays
from brainpace.runs.directory import RunDirectory
from brainpace.runs.tuning import apply_tuned_settings
from brainpace.runtime.jit import jit_top_level
from cl_ad.data.grid import Grid, Volume
from cl_ad.data.volumes import VolumeSubset, compute_mean_volume
from cl_ad.nn.convnet import ConvNet, move_channels_last
from cl_ad.study import CnnStudy, get_stored_network
from cl_ad.training.model import NEEDS_STRATEGY_KEY, CnnModel
from cl_ad.training.steps import CompiledModel, InputNormalization, ModelState

_OCCLUSION_BLOCKS = (6, 8, 6)
_MAX_FOLD_COUNT = 5


def _compute_margin[T: (Array, np.ndarray)](logits: T, target: int) -> T:
    """Subtract the mean logit from the target's. A regression's one output is unchanged."""
    if logits.shape[-1] == 1:
        return logits[..., 0]
    return logits[..., target] - logits.mean(-1)


@jit_top_level(static_argnums=(0, 1))
def _compute_first_block_map(
    compiled: CompiledModel,
    target: int,
    state: ModelState,
    normalization: InputNormalization,
    pair: Array,
) -> Array:
    module, mask = compiled.build_module(state), jnp.ones(2, bool)
    maps = module.blocks[0](
        move_channels_last(compiled.normalize_inputs(pair, normalization)), mask
    )

    def compute_mean_margin(maps: Array) -> Array:
        for block in module.blocks[1:]:
            maps = block(maps, mask)
        return _compute_margin(module.classify(maps)[:, : compiled.class_count], target).mean()

    return (jax.grad(compute_mean_margin)(maps).sum(0) * (maps[0] - maps[1])).sum(-1)


def compute_grad_cam(
    compiled: CompiledModel, model: Arrays, target: int, scan: Volume, baseline: Volume
) -> Volume:
    """Multiply the gradient by the change in activation, at the first block.

    Gradients are not averaged over space (as in HiResCAM), since the dense layer gives every
    position its own weights. The last block is too coarse to identify a region.

    Args:
        compiled: The published network.
        model: The stored model. The maps of its members are averaged.
        target: Index of the class to explain.
        scan: A scan of that class, shape (D, H, W) or (C, D, H, W).
        baseline: The scan to compare it with, of the same shape.

    Returns:
        The map, shape (D, H, W).
    """
    restored, pair = CnnModel.from_arrays(model, compiled), np.stack([scan, baseline])
    maps = [
        _compute_first_block_map(compiled, target, state, restored.normalization, pair)
        for state in restored.states
    ]
    coarse = np.asarray(maps, np.float32).mean(0)
    smooth = ndimage.gaussian_filter(coarse, np.array(coarse.shape) / 24)
    # Pooled voxel i is centered on voxel 2i + 1.5 of the scan.
    return ndimage.affine_transform(smooth, np.eye(3) / 2, -0.75, scan.shape[-3:], order=1)


class _OccludedVolumes:
    """Lazy copies of a scan, each with one block from a baseline. The last copy is unchanged."""

    def __init__(self, scan: Volume, baseline: Volume) -> None:
        edges = [
            np.linspace(0, n, k + 1).round().astype(int)
            for n, k in zip(scan.shape[-3:], _OCCLUSION_BLOCKS, strict=True)
        ]
        slices = [[slice(*pair) for pair in itertools.pairwise(axis)] for axis in edges]
        self.blocks = [*itertools.product([...], *slices), (slice(0),)]
        self.scan, self.baseline, self.shape = scan, baseline, (len(self.blocks), *scan.shape)

    def __getitem__(self, indices: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n *shape"]:
        volumes = np.repeat(self.scan[None].astype(np.float16), len(indices), axis=0)
        for volume, index in zip(volumes, indices, strict=True):
            volume[self.blocks[index]] = self.baseline[self.blocks[index]]
        return volumes


def compute_occlusion(
    study: CnnStudy, method: str, model: Arrays, target: int, scan: Volume, baseline: Volume
) -> Volume:
    """Measure the decrease in the target's logit when a block is replaced by the baseline's.

    Args:
        study: The study that trained the model.
        method: The model's method.
        model: The stored model.
        target: Index of the class to explain.
        scan: A scan of that class, shape (D, H, W) or (C, D, H, W).
        baseline: The scan that supplies the blocks, in all channels at once.

    Returns:
        The decreases, interpolated to shape (D, H, W).
    """
    scores = study.predict_log_probabilities(method, model, _OccludedVolumes(scan, baseline))
    margins = _compute_margin(scores, target)
    decreases = np.reshape(margins[-1] - margins[:-1], _OCCLUSION_BLOCKS)
    factors = np.divide(scan.shape[-3:], decreases.shape)
    return ndimage.zoom(decreases, factors, order=1, mode="nearest", grid_mode=True)


def _choose_target_class(study: CnnStudy) -> int:
    cohort = study.cohort
    if cohort.is_regression or cohort.positive is not None:
        return cohort.positive or 0
    excluded = (
        find_class_index(cohort.classes, study.config.intermediate),
        find_control_class(cohort.classes),
    )
    return next(i for i in range(len(cohort.classes)) if i not in excluded)


def write_saliency_maps(
    study: CnnStudy, grid: Grid, directory: RunDirectory, results: Results
) -> None:
    """Write the maps of the study's best network, averaged over folds, under "figures".

    Args:
        study: The study that trained the models.
        grid: The grid of its volumes.
        directory: The run directory.
        results: The finished jobs of the run.
    """
    ranked = [name for name in results.ranking() if name in study.strategies]
    method = next((name for name in ranked if study.strategies[name]), ranked[0])
    strategy, target = study.strategies[method], _choose_target_class(study)
    maps: dict[str, list[Volume]] = {"background": [], "occlusion": [], "grad_cam": []}
    for job, result in list(results.get_method_results(method).items())[:_MAX_FOLD_COUNT]:
        labels = result.labels[result.test]
        is_target = labels > np.median(labels) if results.is_regression else labels == target
        if is_target.all() or not is_target.any():
            continue
        pair = [
            compute_mean_volume(VolumeSubset(study.volumes, result.test[mask]))
            for mask in (is_target, ~is_target)
        ]
        model = directory.load_model(job)
        maps["background"].append(pair[1].reshape(-1, *grid.shape)[0])
        config = apply_tuned_settings(study.config, model)
        fold_study = study if config == study.config else replace(study, config=config)
        compiled = strategy and get_stored_network(
            strategy, model, pair[0].shape, len(study.cohort.classes), config
        )
        maps["occlusion"].append(compute_occlusion(fold_study, method, model, target, *pair))
        if compiled and compiled.network is ConvNet and not model[NEEDS_STRATEGY_KEY]:
            maps["grad_cam"].append(compute_grad_cam(compiled, model, target, *pair))
    means = {name: np.mean(fold_maps, axis=0) for name, fold_maps in maps.items() if fold_maps}
    for name in means.keys() - {"background"}:
        image = nib.Nifti1Image(*grid.build_image(means[name]))
        image.header["descrip"] = b"from SYNTHETIC scans" * study.cohort.synthetic
        with open_atomic(directory.path / "figures" / f"{name}.nii") as file:
            file.write(image.to_bytes())
    metadata = {"method": np.array(method), "target": np.array(target), "box": grid.box}
    write_arrays(directory.path / "figures" / "explanation.npz", means | metadata)
