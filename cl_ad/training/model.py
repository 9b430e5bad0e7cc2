"""A trained CNN as it is stored, and its predictions."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from brainpace.io.files import Arrays
from brainpace.runtime.pytrees import flatten_pytree, unflatten_pytree
from cl_ad.data.volumes import Volumes
from cl_ad.strategies import Strategy
from cl_ad.training.batch_loader import BatchLoader
from cl_ad.training.epochs import compute_log_probabilities, compute_outputs
from cl_ad.training.steps import CompiledModel, InputNormalization, ModelState

NEEDS_STRATEGY_KEY = "own_network"


def _get_member_prefix(index: int) -> str:
    """Return the text that starts the storage keys of the ensemble member `index`."""
    return f"weights{index or ''}-"


def split_members(arrays: Arrays) -> list[Arrays]:
    """Return the state of each member of the stored model `arrays`, by unprefixed storage key."""
    prefixes = map(_get_member_prefix, range(int(arrays.get("members", 1))))
    return [{k.removeprefix(p): v for k, v in arrays.items() if k.startswith(p)} for p in prefixes]


class CnnModel(NamedTuple):
    """The networks of one job.

    Attributes:
        states: The state of each member of the ensemble.
        normalization: The normalization of the inputs.
        averages_mirror: Whether predictions are averaged with those of the mirror image.
        needs_strategy: Whether prediction needs the user's network or `compute_probabilities`.
    """

    states: tuple[ModelState, ...]
    normalization: InputNormalization
    averages_mirror: bool
    needs_strategy: bool

    def to_arrays(self) -> Arrays:
        """Return the model by storage key."""
        stored = {
            "view": {"center": self.normalization.center, "gain": self.normalization.scale},
            "members": len(self.states),
            "mirror": self.averages_mirror,
            NEEDS_STRATEGY_KEY: self.needs_strategy,
        }
        arrays = flatten_pytree(stored, "")
        for index, state in enumerate(self.states):
            arrays |= flatten_pytree(state.to_storage(), _get_member_prefix(index))
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays, compiled: CompiledModel) -> "CnnModel":
        """Invert `to_arrays`, for the network of `compiled`. Format 1 has one unmirrored member."""
        like = compiled.state_shapes.to_storage()
        states = tuple(
            ModelState.from_storage(unflatten_pytree(like, member, ""))
            for member in split_members(arrays)
        )
        normalization = InputNormalization(arrays.get("view-center"), arrays.get("view-gain"))
        return cls(
            states, normalization, bool(arrays.get("mirror")), bool(arrays[NEEDS_STRATEGY_KEY])
        )

    def predict_log_probabilities(
        self,
        compiled: CompiledModel,
        strategy: Strategy,
        volumes: Volumes,
        batch_size: int,
        covariates: np.ndarray | None = None,
    ) -> Float[np.ndarray, "n classes"]:
        """Average the probabilities over members and mirror images.

        Args:
            compiled: The network.
            strategy: Supplies `compute_probabilities`.
            volumes: The scans, shape (n, D, H, W).
            batch_size: Number of scans in a batch.
            covariates: The encoded covariates, shape (n, n_features), if the model has any.

        Returns:
            The logarithm of the mean probabilities, shape (n, n_classes). In regression, the mean
            z-score, shape (n, 1).
        """
        loader, indices = BatchLoader(volumes, batch_size, covariates), np.arange(volumes.shape[0])
        states, normalization = loader.put_on_mesh((self.states, self.normalization))
        outputs = [
            compute_outputs(compiled, state, loader, indices, normalization, mirrored)
            for state in states
            for mirrored in (False, True)[: 1 + self.averages_mirror]
        ]
        if compiled.is_regression:
            return np.mean(outputs, axis=0, dtype=float)[:, :1]
        predictions = [compute_log_probabilities(strategy, each) for each in outputs]
        return logsumexp(predictions, axis=0) - np.log(len(predictions))
