import hashlib
import importlib
import os
import subprocess
import sys

import pytest

from brainpace import InputError
from brainpace.execution import plugins

HELPER_SOURCE = """
SCALE = 2.0
UNUSED = 1
def scale(value):
    return SCALE * value
def shift(value):
    return value + 0.125
"""
PLUGIN_SOURCE = '''
import dataclasses, functools, logging, threading
import jax, jax.numpy as jnp, numpy as np, optax, pandas as pd
from flax import nnx
import cl_ad
import plugin_helper
from brainpace import pacing

logger, lock = logging.getLogger("plugin"), threading.Lock()
NAMES = {"a", "b", "c", "d"}
WEIGHTS, OFFSETS = np.array([1.0, 3.0]), jnp.array([5.0, 6.0])
TABLE = pd.DataFrame({"age": [70, 71]})
SCHEDULE, KEY = optax.linear_schedule(0.7, 0.0, 10), jax.random.key(11)

@dataclasses.dataclass(frozen=True)
class Options:
    margin: float = 0.3
    @property
    def doubled(self):
        return 2 * self.margin
    @functools.cached_property
    def tripled(self):
        return 3 * self.margin

def count_down(n):
    return 17 if n == 0 else count_down(n - 1)

@jax.custom_vjp
def clip(x):
    return x
clip.defvjp(lambda x: (x, None), lambda _, g: (g * 0.9,))

@jax.jit
def penalize(logits):
    return 0.01 * jnp.sum(jax.nn.relu(clip(logits)))

def loss(logits, label, gamma, epsilon=1e-3):
    """A docstring."""
    from plugin_helper import shift
    with lock:
        logger.debug("%s", (NAMES, TABLE, SCHEDULE, KEY, Options(), count_down(2)))
    return shift(plugin_helper.scale(WEIGHTS[label] + OFFSETS[0])) + penalize(logits)

def build_filter(limit):
    return lambda samples: samples.labels < limit

class Network(nnx.Module):
    WIDTH = 16
    def __init__(self, shape, n_classes, config, rngs):
        super().__init__()
        self.head = nnx.Linear(self.WIDTH, n_classes, rngs=rngs)
    def __call__(self, volumes, mask):
        return self.head(jnp.tanh(volumes))

strategy = cl_ad.Strategy(
    rounds=(cl_ad.Round(build_filter(1)), cl_ad.Round(new_head=True)),
    loss=functools.partial(loss, gamma=4),
    curriculum=cl_ad.in_order(jnp.negative, pacing.linear, 0.25),
    network=Network,
)
'''
REFERENCE = "plugin_module:strategy"


@pytest.fixture
def write_plugin(tmp_path, monkeypatch):
    """Write both modules with one text replacement, and unload their previous versions."""

    def unload_modules():
        for name in ("plugin_module", "plugin_helper"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def write(old="", new=""):
        assert not old or (PLUGIN_SOURCE + HELPER_SOURCE).count(old) == 1
        for name, source in (("plugin_module", PLUGIN_SOURCE), ("plugin_helper", HELPER_SOURCE)):
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        unload_modules()

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write()
    yield write
    unload_modules()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2.0", "SCALE = 3.0"),
        ("SCALE * value", "SCALE / value"),
        ("0.125", "0.5"),
        ('"d"', '"e"'),
        ("[1.0, 3.0]", "[1.0, 4.0]"),
        ("[5.0, 6.0]", "[5.0, 7.0]"),
        ("71", "72"),
        ("0.7,", "0.8,"),
        ("key(11)", "key(12)"),
        ("0.3", "0.4"),
        ("2 * self", "5 * self"),
        ("3 * self", "5 * self"),
        ("17", "18"),
        ("0.9", "0.8"),
        ("0.01", "0.02"),
        ("nn.relu", "nn.gelu"),
        ("1e-3", "1e-4"),
        ("gamma=4", "gamma=5"),
        ("build_filter(1)", "build_filter(2)"),
        ("WIDTH = 16", "WIDTH = 32"),
        ("jnp.tanh", "jnp.sin"),
        ("new_head=True", "roi_only=True"),
        ("jnp.negative", "jnp.positive"),
        ("pacing.linear", "pacing.root"),
        ("0.25", "0.5"),
    ],
)
def test_code_hash_changes_with_each_dependency(write_plugin, old, new):
    stored_hash = plugins.compute_code_hash(REFERENCE)
    write_plugin(old, new)
    assert not plugins.matches_code_hash(stored_hash, REFERENCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("network=Network,\n)", "network=Network,\n)\nother = cl_ad.Strategy(loss=penalize)"),
        ("import cl_ad\n", "import cl_ad\n\n# A comment.\ndef unrelated():\n    pass\n"),
        ('"""A docstring."""', ""),
        ("UNUSED = 1", "UNUSED = 2"),
    ],
)
def test_code_hash_ignores_unrelated_edits(write_plugin, old, new):
    stored_hash = plugins.compute_code_hash(REFERENCE)
    write_plugin(old, new)
    assert plugins.matches_code_hash(stored_hash, REFERENCE)


def test_code_hash_is_equal_after_use_and_in_another_process(write_plugin):
    from flax import nnx

    strategy = plugins.load_plugin(REFERENCE)
    expected = plugins.compute_value_hash(strategy)
    strategy.loss(sys.modules["plugin_module"].OFFSETS, 0)
    nnx.split(nnx.eval_shape(lambda: strategy.network((2,), 2, None, nnx.Rngs(0))))
    assert plugins.compute_value_hash(strategy) == expected
    # This process wraps functions in shape checks, so two unwrapped processes are compared.
    script = f"from {plugins.__name__} import *; print(compute_code_hash({REFERENCE!r}))"
    hashes = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in ("1", "2")
    }
    assert len(hashes) == 1


def test_matches_code_hash_accepts_format_1_file_hash(write_plugin):
    digests = [hashlib.sha256(text.encode()).digest() for text in (HELPER_SOURCE, PLUGIN_SOURCE)]
    stored_hash = hashlib.sha256(b"".join(digests)).hexdigest()[:32]
    assert plugins.matches_code_hash(stored_hash, REFERENCE)
    assert plugins.matches_code_hash("", "simple")
    write_plugin("SCALE = 2.0", "SCALE = 3.0")
    assert not plugins.matches_code_hash(stored_hash, REFERENCE)


@pytest.mark.parametrize(
    "reference", ["dir/module.py:name", "absent_module:name", "plugin_helper:x"]
)
def test_load_plugin_names_invalid_reference(write_plugin, reference):
    with pytest.raises(InputError, match=reference):
        plugins.load_plugin(reference)
