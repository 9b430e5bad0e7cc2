"""Datasets and results in the terminal."""

from brainpace.data.dataset import Dataset
from brainpace.data.validation import print_cohort_summary
from brainpace.evaluation.design import Design
from brainpace.evaluation.results import Results
from brainpace.io.console import print_output, print_table
from brainpace.runs.directory import RunDirectory
from brainpace.runs.permutation_test import compute_p_values, read_permutations

# Short headers, so that the table fits 80 columns.
_HEADERS = {
    "balanced_accuracy": "balanced",
    "accuracy": "acc",
    "sensitivity": "sens",
    "specificity": "spec",
}


def print_dataset(dataset: Dataset) -> None:
    """Print the cohort summary and the dataset's notes."""
    print_cohort_summary(dataset.cohort)
    for note in dataset.notes:
        print_output(note)


def print_results(results: Results) -> None:
    """Print the mean test metrics, and the permutation test if the run has one."""
    qualifier = " on SYNTHETIC data" if results.cohort.synthetic else ""
    qualifier += " with SHUFFLED labels" if results.metadata.restore(Design).shuffle_labels else ""
    table = results.summary().rename(columns=_HEADERS)
    cells = {
        name: table[name].map("{:.3f}".format).replace("nan", "-") for name in table.columns[1:-2]
    }
    table = table.assign(**cells, seconds=table["seconds"].round(1))
    print_table(table, f"Results{qualifier}: means over test folds")
    if results.directory:
        p_values = compute_p_values(results, read_permutations(RunDirectory(results.directory)))
        if len(p_values):
            print_table(p_values.round(4), "Against labels shuffled within sites")
