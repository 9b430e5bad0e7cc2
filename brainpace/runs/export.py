"""A final model as a serialized `jax.export` function, with a JSON description."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from brainpace.data.dataset import PathLike
from brainpace.errors import format_items, require
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays, open_atomic
from brainpace.runs.output_directory import check_output_directory, write_manifest
from brainpace.runs.prediction import Predictor, Prevalence, describe_predictors, open_predictors
from brainpace.runs.stored_run import StoredRun

PLATFORMS = ("cpu", "cuda", "tpu")
_FUNCTION_NAME = "model.jax"
_MANIFEST_NAME = "model.json"
_USAGE = (
    f'jax.export.deserialize(bytearray(Path("{_FUNCTION_NAME}").read_bytes())).call(*inputs) '
    "returns a dictionary of the outputs. It needs only the packages jax and flatbuffers."
)


class ExportInput(NamedTuple):
    """One argument of an exported function. `shape` omits the leading batch axis."""

    name: str
    shape: tuple[int, ...]
    description: str
    dtype: str = "float32"


@dataclass(frozen=True)
class ExportSpec:
    """What a study exports of one model.

    Attributes:
        compute_outputs: Maps one array for each of `inputs`, with a batch axis of size 1, to the
            probabilities or the predicted target, shape (1, n_outputs).
        inputs: The arguments, in order.
        preprocessing: How to compute the arguments. It is written as JSON.
        files: The content of files that `preprocessing` refers to, by name.
    """

    compute_outputs: Callable[..., Array]
    inputs: Sequence[ExportInput]
    preprocessing: Mapping[str, object]
    files: Mapping[str, bytes] = field(default_factory=dict)


def _require_final_model(run: StoredRun) -> None:
    fitted = [
        method
        for method in run.results.methods
        if run.directory.is_done(run.final_job._replace(method=method))
    ]
    alternative = f"Or set `method` to one that has it: {format_items(fitted)}." if fitted else ""
    require(
        run.method in fitted,
        f"{run.method} has no final model. Train one with fit_final_model, or with: brainpace fit "
        f'`run="{run.directory.path}"` `method="{run.method}"`\n{alternative}'.strip(),
    )


def _serialize_function(predictor: Predictor, spec: ExportSpec) -> bytearray:
    factors = predictor.prior_factors

    def predict_scan(*inputs: Array) -> dict[str, Array]:
        outputs = spec.compute_outputs(*(array[None] for array in inputs))[0].astype(jnp.float32)
        if predictor.run.metadata.is_regression:
            return {"predicted": outputs[0]}
        weighted = outputs if factors is None else outputs * jnp.asarray(factors, jnp.float32)
        predicted = outputs.argmax().astype(jnp.int32)
        return {"predicted": predicted, "probabilities": weighted / weighted.sum()}

    [batch] = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct((batch, *each.shape), each.dtype) for each in spec.inputs]
    # Under `vmap` a model sees static shapes only, so `len` and `reshape` work in any network.
    # The default precision of GPUs and TPUs would change the third digit of a probability.
    with jax.default_matmul_precision("highest"):
        export_function = jax.export.export(jax.jit(jax.vmap(predict_scan)), platforms=PLATFORMS)
        return export_function(*shapes).serialize()


def _describe_outputs(predictor: Predictor) -> dict[str, object]:
    run, factors = predictor
    classes, positive = run.metadata.classes, run.metadata.positive
    if run.metadata.is_regression:
        return {
            "target": run.results.cohort.label_column,
            "outputs": {"predicted": "The target in its own unit: float32, shape (batch,)."},
        }
    thresholds = [1 / len(classes)] * len(classes) if factors is None else factors / factors.sum()
    return {
        "classes": classes,
        "positive_class": None if positive is None else classes[positive],
        "outputs": {
            "predicted": "The index into classes: int32, shape (batch,).",
            "probabilities": f"In the order of classes: float32, shape (batch, {len(classes)}).",
        },
        "decision_rule": "predicted = argmax(probabilities / thresholds)",
        "thresholds": list(thresholds),
    }


def export_final_model(
    run: PathLike | Results,
    study: str,
    method: str | None,
    prevalence: Prevalence | None,
    output_directory: PathLike,
    build_spec: Callable[[StoredRun, Arrays], ExportSpec],
) -> Path:
    """Write a method's final model as model.jax, and its description as model.json.

    Args:
        run: The run directory, or results that have one.
        study: The study that the run must belong to.
        method: The method; by default, the run's best.
        prevalence: The class fractions to calibrate to; None for those of the training set.
        output_directory: A new directory, or that of an earlier export.
        build_spec: Maps the method and its stored model to what is exported.

    Returns:
        The path of model.jax.
    """
    directory = Path(output_directory)
    check_output_directory(directory, _MANIFEST_NAME)
    [predictor] = open_predictors(run, study, method, prevalence)
    stored = predictor.run
    _require_final_model(stored)
    spec = build_spec(stored, stored.directory.load_model(stored.final_job))
    serialized = bytes(_serialize_function(predictor, spec))
    manifest = {
        "jax_version": jax.__version__,
        "function": _FUNCTION_NAME,
        "usage": _USAGE,
        "platforms": PLATFORMS,
        "study": study,
        "method": stored.method,
        "task": stored.metadata.task,
        "synthetic": stored.metadata.synthetic,
        "inputs": [
            {"name": name, "shape": ["batch", *shape], "dtype": dtype, "description": description}
            for name, shape, description, dtype in spec.inputs
        ],
        **_describe_outputs(predictor),
        "preprocessing": spec.preprocessing,
        "notes": describe_predictors([predictor]),
    }
    # An interruption must not leave an earlier function beside the new description.
    (directory / _FUNCTION_NAME).unlink(missing_ok=True)
    write_manifest(directory / _MANIFEST_NAME, manifest)
    for name, content in {**spec.files, _FUNCTION_NAME: serialized}.items():
        with open_atomic(directory / name) as file:
            file.write(content)
    return directory / _FUNCTION_NAME
