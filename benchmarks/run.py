"""Times brainpace and its peers on synthetic data, and prints a Markdown table.

Usage: python benchmarks/run.py [--quick] [GROUP ...].
"""

import argparse
import importlib
import os
import sys

DEFAULT_GROUPS = ("cnn_step", "cnn_fold", "connectomes", "estimators", "commands")
OPTIONAL_GROUPS = ("scale", "accelerator")


def main():
    """Print each row of the requested groups as soon as it is measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    group_names = ", ".join(DEFAULT_GROUPS + OPTIONAL_GROUPS)
    parser.add_argument("groups", nargs="*", default=DEFAULT_GROUPS, help=group_names)
    parser.add_argument("--quick", action="store_true", help="Use fewer folds or smaller inputs.")
    arguments = parser.parse_args()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They slow the peers down.
        os.environ.pop(name, None)

    # That group only starts processes, and this one must not hold their accelerator.
    if "accelerator" not in arguments.groups:
        import jax

        import brainpace

        brainpace.setup()
        print(f"Devices: {jax.devices()}", file=sys.stderr)
    elif len(arguments.groups) > 1:
        parser.error("Run the group accelerator by itself.")
    print("| Work | brainpace | Peer | Its figure | Ratio |\n| --- | --- | --- | --- | --- |")
    for group in arguments.groups:
        for row in importlib.import_module(group).generate_rows(arguments.quick):
            print(row, flush=True)


if __name__ == "__main__":
    main()
