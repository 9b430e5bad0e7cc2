"""Prose that defines a user's own method. A run stores it, so its report imports no user code."""

# It imports matplotlib, which a run of built-in methods does not need.
__lazy_modules__ = ["brainpace.report.reporter"]

import inspect
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from flax import nnx

from brainpace.errors import format_items
from brainpace.report.reporter import render_text
from cl_ad.strategies import Round, Strategy
from cl_ad.study import CnnStudy

# The fields of `Strategy` that are functions, and their names for a reader.
_PART_NAMES = {
    "loss": "loss",
    "build_targets": "targets",
    "compute_probabilities": "mapping from outputs to probabilities",
    "compute_difficulty": "difficulty score",
    "build_optimizer": "optimizer",
    "augment": "augmentation",
}
_MAX_LAYER_COUNT = 12


def _render(macro: str, *args: Any, **kwargs: Any) -> str:
    return render_text(__package__, "report.jinja", macro, *args, **kwargs)


def _get_summary(function: Any) -> str:
    """Return the first paragraph of an own docstring, without its final period."""
    text = function.__doc__ if inspect.isfunction(function) or inspect.isclass(function) else ""
    return " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split()).rstrip(".")


def describe_function(function: Any) -> str:
    """Name a function, with the numbers and strings that are bound to it and its docstring.

    >>> from cl_ad.losses import focal
    >>> describe_function(partial(focal, focus=3.0)).split(" (")[0]
    'focal(focus=3.0)'
    """
    keywords = function.keywords if isinstance(function, partial) else {}
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    name = getattr(function, "__name__", type(function).__name__)
    name = "an unnamed function" if name == "<lambda>" else name
    bound = [f"{k}={v!r}" for k, v in keywords.items() if isinstance(v, int | float | str)]
    name += f"({', '.join(bound)})" if bound else ""
    return f'{name} ("{summary}")' if (summary := _get_summary(function)) else name


def _list_layers(module: nnx.Module) -> Iterator[str]:
    """Yield the name, the type and the largest parameter's shape of each layer that has one."""
    for path, layer in nnx.iter_modules(module):
        shapes = [value.shape for value in vars(layer).values() if isinstance(value, nnx.Param)]
        if shapes:
            name, shape = ".".join(map(str, path)) or "top level", max(shapes, key=math.prod)
            yield f"{name} ({type(layer).__name__}, {' × '.join(map(str, shape)) or 1})"


def _describe_network(study: CnnStudy, network: Any) -> str:
    config, shape = study.config, study.volumes.shape[1:]
    output_count = study.cohort.output_count + len(config.privileged)
    module = nnx.eval_shape(lambda: network(shape, output_count, config, nnx.Rngs(0)))
    parameters = jax.tree.leaves(nnx.state(module, nnx.Param))
    return _render(
        "custom_network",
        describe_function(network),
        f"{sum(math.prod(leaf.shape) for leaf in parameters):,}",
        format_items(list(_list_layers(module)), _MAX_LAYER_COUNT),
    )


def describe_strategy(study: CnnStudy, strategy: Strategy) -> str:
    """Describe each part in which `strategy` differs from plain training of the study's network."""
    default, curriculum = Strategy(), strategy.curriculum
    parts = {
        name: describe_function(getattr(strategy, field))
        for field, name in _PART_NAMES.items()
        if getattr(strategy, field) is not getattr(default, field)
    }
    # The built-in curricula are closures, which the function that builds them names best.
    update = getattr(curriculum and curriculum.update, "__qualname__", "")
    builder, is_closure, _ = update.partition(".<locals>")
    rounds = [
        (describe_function(stage.include) if stage.include is not Round().include else "", stage)
        for stage in (strategy.rounds if strategy.rounds != default.rounds else ())
    ]
    return _render(
        "custom_strategy",
        _describe_network(study, strategy.network) if strategy.network else "",
        parts,
        curriculum,
        builder if is_closure else curriculum and describe_function(curriculum.update),
        rounds,
        has_pace_reference=strategy.pace_reference is not None,
    )


def define_methods(study: CnnStudy) -> dict[str, str]:
    """Define each method of `study` that is not a built-in one under its own name."""
    definitions = {}
    for name, value in study.named_methods.items():
        strategy = study.strategies[name]
        if strategy and (not isinstance(value, str) or ":" in value):
            definitions[name] = describe_strategy(study, strategy)
        elif value != name:
            definitions[name] = _render(
                "definition", value, study.config, study.cohort.is_regression
            )
    return definitions
