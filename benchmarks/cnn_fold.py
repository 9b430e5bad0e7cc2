"""Whole `cnn` commands against PyTorch, in new processes with empty caches."""

import tempfile
from pathlib import Path

from timing import build_input_flags, format_megabytes, format_row, run_brainpace, run_python

from brainpace.execution.local import MAX_DEFAULT_WORKER_COUNT
from brainpace.runtime.threads import count_usable_cores
from cl_ad.data.phantom import write_phantom

PEER_SCRIPT = Path(__file__).with_name("torch_study.py")


def time_run(work, table, flags, variants, process_count=1):
    """Yield the time and the memory of one command, against the best of PyTorch's `variants`."""
    with tempfile.TemporaryDirectory() as run:
        usage = run_brainpace("cnn", *build_input_flags(table), *flags, "--noreport", "--out", run)
        peers = {
            f"PyTorch, {variant}, {process_count} process(es)": run_python(
                PEER_SCRIPT, table.parent, run, variant, "float32", process_count
            )
            for variant in variants
        }
    work = f"{work}, {len(list(table.parent.glob('*.gz')))} scans"
    yield format_row(work, usage.seconds, {name: peer.seconds for name, peer in peers.items()})
    memories = {name: peer.memory for name, peer in peers.items()}
    yield format_row("Its peak memory", usage.memory, memories, format_megabytes)


def generate_rows(quick):
    """Yield this group's rows. With `quick`, the cohort is halved and PyTorch runs only eagerly."""
    variants = ("eager",) if quick else ("eager", "compiled")
    with tempfile.TemporaryDirectory() as directory:
        table = write_phantom(Path(directory), subjects=26 if quick else 52)
        work, process_count = (
            "Five folds of the default methods",
            min(count_usable_cores(), MAX_DEFAULT_WORKER_COUNT),
        )
        yield from time_run(work, table, [], variants, process_count)
        for method in ("simple", "spcl2"):
            flags = "--recipe", "paper", "--methods", method, "--epochs", 30, "--fold", 0
            work = f"One fold of `{method}`, paper recipe, 30 epochs"
            yield from time_run(work, table, flags, variants)
