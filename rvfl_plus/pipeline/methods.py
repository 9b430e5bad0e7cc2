"""The method names of the connectome study."""

import re
from dataclasses import replace

from brainpace.errors import format_items, require
from rvfl_plus.config import METHODS, PipelineConfig
from rvfl_plus.core.cascade import Architecture
from rvfl_plus.core.self_paced import MethodSpec


def find_method(name: str, config: PipelineConfig) -> MethodSpec:
    """Resolve a method name.

    Args:
        name: One of `METHODS`. "cmc" and "spl_cmc" take a size: "cmc_4x7" has 4 layers of 7
            columns.
        config: The settings of the networks.

    Returns:
        The method.

    Raises:
        InputError: If the name is unknown.
    """
    if sized := re.fullmatch(r"(cmc|spl_cmc)_([1-9]\d?)x([1-9]\d?)", name):
        name, config = sized[1], replace(config, layers=int(sized[2]), columns=int(sized[3]))
    require(
        name in METHODS,
        f"There is no method {name!r}. Choose `methods` from {format_items(METHODS)}, "
        "or a size such as cmc_4x7.",
    )
    column = Architecture(
        hidden_count=config.hidden,
        activation=config.activation,
        hidden_scale=config.hidden_gain,
        has_intercept=config.intercept,
    )
    cascade = replace(
        column,
        layer_count=config.layers,
        column_count=config.columns,
        cascade_epsilon=config.cascade_epsilon,
        cascade_scores=config.cascade_scores,
    )
    return {
        "linear": MethodSpec(replace(column, hidden_count=0), False),
        "elm": MethodSpec(replace(column, has_direct_links=False, hidden_scale=1.0), False),
        "rvfl": MethodSpec(column, False),
        "rvfl_plus": MethodSpec(column, True),
        "cmc": MethodSpec(cascade, True),
        "spl_cmc": MethodSpec(cascade, True, config.shares, config.stopping),
    }[name]
