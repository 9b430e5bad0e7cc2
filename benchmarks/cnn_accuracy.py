"""Accuracy of the CNN strategies with clean and wrong labels, as a Markdown table.

Runs are stored under OUTPUT, so a repeated command resumes them. If cleanlab is installed, its
label quality score is evaluated on the same out-of-fold predictions.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import brainpace
import cl_ad
from brainpace.evaluation.label_issues import compute_detection_auc
from brainpace.evaluation.metrics import compute_metrics

CLASS_ORDERS = {"ixi": ("young", "middle", "old"), "phantom": ("NC", "MCI", "AD")}


def load_task(arguments):
    """Load IXI's age groups, or a synthetic phantom of 100 participants at 6 mm."""
    if arguments.task == "ixi":
        options = brainpace.CohortOptions(label="age_group")
        return cl_ad.load_dataset(arguments.ixi / "participants.tsv", arguments.ixi / "t1", options)
    table = arguments.output / "phantom" / "cohort.csv"
    if not table.exists():
        cl_ad.write_phantom(table.parent, 100)
    return cl_ad.load_dataset(table, table.parent, cl_ad.VolumeOptions(shape=(22, 30, 22)))


def add_neighbor_noise(dataset, class_order, fraction, seed):
    """Move the labels of a fraction of all participants to an adjacent class."""
    cohort, rng = dataset.cohort, np.random.default_rng(seed)
    participants = cohort.participant_indices
    count = participants.max() + 1
    is_changed = (rng.permutation(count) < round(fraction * count))[participants]
    ranks = np.array([class_order.index(name) for name in cohort.scans["label"]])
    neighbors = np.where(ranks == 1, rng.choice([0, 2], count)[participants], 1)
    labels = np.array(class_order)[np.where(is_changed, neighbors, ranks)]
    return cl_ad.build_dataset(dataset.volumes[np.arange(len(cohort))], labels, participants)


def compute_cleanlab_auc(results, method):
    """Score each job's training labels as `compute_detection_auc` does, with cleanlab's score."""
    from cleanlab.rank import get_label_quality_scores

    jobs, truth, aucs = results.get_method_results(method), results.cohort.labels, []
    for job, result in jobs.items():
        probabilities = np.full((len(truth), 3), 1 / 3)
        for other in (other for key, other in jobs.items() if key.repeat == job.repeat):
            probabilities[other.test] = other.decision_scores
        labels = result.labels[result.train]
        quality = get_label_quality_scores(labels, probabilities[result.train])
        aucs.append(roc_auc_score(labels != truth[result.train], -quality))
    return np.mean(aucs)


def format_row(name, results, method, true_labels):
    """Summarize one method's test folds against `true_labels`."""
    jobs = results.get_method_results(method).values()
    metrics = [compute_metrics(true_labels[r.test], r.decision_scores, None) for r in jobs]
    accuracies = 100 * np.array([values["balanced_accuracy"] for values in metrics])
    detection = compute_detection_auc(results).query("method == @method")["auc"]
    has_peer = len(detection) and importlib.util.find_spec("cleanlab")
    cells = [
        *(name, method, len(jobs)),
        f"{accuracies.mean():.1f} ± {accuracies.std(ddof=1):.1f}",
        f"{np.mean([values['auc'] for values in metrics]):.3f}",
        f"{accuracies.min():.0f}",
        f"{100 * np.mean([r.weights[-1].mean() for r in jobs]):.0f}",
        f"{detection.mean():.3f}" if len(detection) else "",
        f"{compute_cleanlab_auc(results, method):.3f}" if has_peer else "",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    """Run one condition, and print a row for each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("task", choices=CLASS_ORDERS)
    parser.add_argument("methods", help="Comma-separated.")
    parser.add_argument("--ixi", type=Path, help="The directory with participants.tsv and t1.")
    parser.add_argument("--noise", type=float, default=0.0, help="Fraction of wrong labels.")
    parser.add_argument("--neighbors", action="store_true", help="Only to adjacent classes.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ensemble", type=int, default=1)
    parser.add_argument("--privileged", nargs="*", default=())
    arguments = parser.parse_args()
    brainpace.setup()
    dataset, class_order = load_task(arguments), CLASS_ORDERS[arguments.task]
    true_labels, noise = dataset.cohort.labels, arguments.noise
    name = f"{arguments.task}-{noise:g}{'-neighbors' * arguments.neighbors}-seed{arguments.seed}"
    name += f"-ensemble{arguments.ensemble}" * (arguments.ensemble > 1)
    name = "-".join([name, *arguments.privileged])
    if arguments.neighbors:
        dataset, noise = add_neighbor_noise(dataset, class_order, noise, arguments.seed), 0.0
    results = cl_ad.run_study(
        dataset,
        arguments.methods.split(","),
        config=cl_ad.TrainConfig(
            intermediate=class_order[1],
            ensemble=arguments.ensemble,
            privileged=arguments.privileged,
        ),
        design=brainpace.Design(repeats=arguments.repeats, seed=arguments.seed, label_noise=noise),
        output_directory=arguments.output / name,
        explain=False,
    )
    columns = "Run", "Method", "Folds", "Balanced accuracy", "AUC", "Worst fold", "Included, %"
    print(f"| {' | '.join(columns)} | Detection AUC | cleanlab |\n{'| --- ' * 9}|")
    for method in results.methods:
        print(format_row(name, results, method, true_labels))


if __name__ == "__main__":
    main()
