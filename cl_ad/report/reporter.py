"""The CNN study's reporter and saliency figures. Its prose is in report.jinja."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from brainpace.evaluation.results import Results
from brainpace.evaluation.splits import FINAL_KEY
from brainpace.io.files import Arrays
from brainpace.report.formats import describe_direction
from brainpace.report.reporter import (
    Block,
    FigureBlock,
    Heading,
    StudyReporter,
    read_explanation,
    render_text,
)
from brainpace.report.style import create_subplots
from cl_ad.config import METHODS, TrainConfig
from cl_ad.data.options import VolumeOptions

_REFERENCES = {
    "Castells et al. 2020": "T. Castells, P. Weinzaepfel and J. Revaud. SuperLoss: a generic loss "
    "for robust curriculum learning. Advances in Neural Information Processing Systems 33, 2020.",
    "Cui et al. 2019": "Y. Cui, M. Jia, T.-Y. Lin, Y. Song and S. Belongie. Class-balanced loss "
    "based on effective number of samples. IEEE/CVF Conference on Computer Vision and Pattern "
    "Recognition, 2019.",
    "Gracias and Silveira": "C. Gracias and M. Silveira. Curriculum learning for early "
    "Alzheimer's Disease diagnosis. 44th Annual International Conference of the IEEE "
    "Engineering in Medicine and Biology Society, 2022.",
    "He et al. 2016": "K. He, X. Zhang, S. Ren and J. Sun. Deep residual learning for image "
    "recognition. IEEE Conference on Computer Vision and Pattern Recognition, 2016.",
    "Huber 1964": "P. J. Huber. Robust estimation of a location parameter. The Annals of "
    "Mathematical Statistics 35(1):73–101, 1964.",
    "Jiang et al. 2015": "L. Jiang, D. Meng, Q. Zhao, S. Shan and A. G. Hauptmann. Self-paced "
    "curriculum learning. Proceedings of the 29th AAAI Conference on Artificial Intelligence, "
    "2015.",
    "Kumar et al. 2010": "M. P. Kumar, B. Packer and D. Koller. Self-paced learning for latent "
    "variable models. Advances in Neural Information Processing Systems 23:1189–1197, 2010.",
    "Lin et al. 2017": "T.-Y. Lin, P. Goyal, R. Girshick, K. He and P. Dollár. Focal loss for "
    "dense object detection. IEEE International Conference on Computer Vision, 2017.",
    "Peng et al. 2021": "H. Peng, W. Gong, C. F. Beckmann, A. Vedaldi and S. M. Smith. Accurate "
    "brain age prediction with lightweight deep neural networks. Medical Image Analysis 68, 2021.",
    "Wen et al. 2020": "J. Wen, E. Thibeau-Sutre, M. Diaz-Melo et al. Convolutional neural "
    "networks for classification of Alzheimer's disease: overview and reproducible evaluation. "
    "Medical Image Analysis 63, 2020.",
    "Wu et al. 2021": "X. Wu, E. Dyer and B. Neyshabur. When do curricula work? International "
    "Conference on Learning Representations, 2021.",
}
_MAP_TITLES = {"grad_cam": "Grad-CAM", "occlusion": "Occlusion"}
# By axis of a (z, y, x) volume: the view's name, and its first and last slice as fractions.
_VIEWS = (("Axial", 0.25, 0.85), ("Coronal", 0.15, 0.8), ("Sagittal", 0.15, 0.85))
_SLICE_COUNT = 7  # Odd, so that one sagittal slice is on the midline.
_render = partial(render_text, __package__, "report.jinja")


def plot_saliency_map(explanation: Arrays, name: str) -> Figure:
    """Plot one saliency map on axial, coronal and sagittal slices of the mean scan.

    Args:
        explanation: The volumes "background" and `name`, shape (z, y, x), and "box", the lower
            and upper (x, y, z) bounds in millimeters, shape (2, 3).
        name: The map to plot.

    Returns:
        A figure with a row of slices for each view.
    """
    background, bounds = explanation["background"], explanation["box"].T[::-1]
    saliency = explanation[name] / max(np.abs(explanation[name]).max(), 1e-30)
    # Scans may be in any unit. The margin keeps the brightest tissue gray under the overlay.
    gray_range = {"vmin": background.min(), "vmax": background.min() + 1.4 * np.ptp(background)}
    figure, axes = create_subplots(len(_VIEWS) * _SLICE_COUNT, _SLICE_COUNT, 1.2)
    for dimension, (view, first, last) in enumerate(_VIEWS):
        vertical, horizontal = np.delete(bounds, dimension, axis=0)
        style = {"origin": "lower", "extent": (*horizontal, *vertical), "interpolation": "bilinear"}
        size, (low, high) = background.shape[dimension], bounds[dimension]
        indices = (np.linspace(first, last, _SLICE_COUNT) * size).astype(int)
        row = axes[dimension * _SLICE_COUNT :][:_SLICE_COUNT]
        for axis, index in zip(row, indices, strict=True):
            values = saliency.take(index, dimension)
            opacity = np.clip(2.5 * np.abs(values) - 0.25, 0, 0.9)
            axis.imshow(background.take(index, dimension), "gray", **gray_range, **style)
            image = axis.imshow(100 * values, "RdBu_r", vmin=-100, vmax=100, alpha=opacity, **style)
            position = low + (index + 0.5) / size * (high - low)
            axis.set(xticks=[], yticks=[], title=f"{'zyx'[dimension]} = {position:z.0f} mm")
        row[0].set_ylabel(view)
    figure.colorbar(image, ax=axes, shrink=0.6, label=f"{_MAP_TITLES[name]}, % of the peak")
    return figure


class CnnReporter:
    """Implements `StudyReporter` for the CNN study."""

    baselines: Sequence[str] = ("simple", "linear")
    proposed_methods: Sequence[str] = ("robust_spl", "spcl1", "spcl2", "spl")
    controls: Sequence[str] = ("random_pace", "anti_spl", "linear")
    step_name = "Epoch"
    references: Mapping[str, str] = _REFERENCES

    def is_builtin(self, method: str) -> bool:
        """Return whether `method` is a built-in strategy."""
        return method.partition("@")[0] in METHODS

    def describe_method(self, method: str, results: Results) -> str:
        """Return the definition of `method` under the run's settings."""
        return _render(
            "definition", method, results.metadata.restore(TrainConfig), results.is_regression
        )

    def describe_pipeline(self, results: Results) -> str:
        """Return the paragraph on preprocessing, the network and its training."""
        metadata, job_results = results.metadata, results.job_results.values()
        flips = [int(result.choices["flip"]) for result in job_results if "flip" in result.choices]
        config, sources = metadata.restore(TrainConfig), metadata.sources
        has_network = set(results.methods) != {"linear"}
        options = metadata.restore(VolumeOptions) if "shape" in metadata.settings else None
        parts = [
            _render("inputs", config, options, sources, len(sources.get("data", ()))),
            _render(
                "training",
                config,
                config.widths or metadata.settings.get("default_widths"),
                has_network,
                has_validation=any(len(result.validation) for result in job_results),
                flip_counts=(sum(flips), len(flips)),
                is_regression=results.is_regression,
            ),
        ]
        folds = [int(r.choices["source_fold"]) for r in job_results if "source_fold" in r.choices]
        if folds:
            parts.append(
                _render(
                    "transfer", config, sources["init_from"], folds.count(FINAL_KEY[1]), len(folds)
                )
            )
        return " ".join(filter(None, parts))

    def build_blocks(self, results: Results) -> Iterator[Block]:
        """Yield the saliency maps, if the run stored any."""
        explanation = read_explanation(results)
        yield Heading("Saliency")
        for name in _MAP_TITLES:
            if name in explanation:
                direction = describe_direction(results.cohort, int(explanation["target"]))
                method = str(explanation["method"])
                caption = _render(
                    "saliency_caption", name, method, direction, results.is_regression
                )
                yield FigureBlock(name, caption, plot_saliency_map(explanation, name))


REPORTER: StudyReporter = CnnReporter()
