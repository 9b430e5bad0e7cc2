"""Curriculum and self-paced training of a 3D-CNN (Gracias and Silveira)."""

# Resolved on first use, so that `--help` never imports JAX. Python 3.12 imports them eagerly.
__lazy_modules__ = [
    "cl_ad",
    "cl_ad.api",
    "cl_ad.config",
    "cl_ad.curricula",
    "cl_ad.data.loading",
    "cl_ad.data.options",
    "cl_ad.data.phantom",
    "cl_ad.deployment.export",
    "cl_ad.nn.convnet",
    "cl_ad.prediction",
    "cl_ad.regression",
    "cl_ad.samples",
    "cl_ad.strategies",
]

from cl_ad import losses, samples
from cl_ad.api import compare, fit_final_model, run_study
from cl_ad.config import TrainConfig
from cl_ad.curricula import (
    Curriculum,
    build_prior_curriculum,
    build_robust_curriculum,
    in_order,
    self_paced,
    self_paced_curriculum,
)
from cl_ad.data.loading import VolumeDataset, build_dataset, load_dataset
from cl_ad.data.options import VolumeOptions
from cl_ad.data.phantom import write_phantom
from cl_ad.deployment.export import export_model
from cl_ad.nn.convnet import ConvNet
from cl_ad.prediction import Model, load_model, predict
from cl_ad.regression import build_residual_curriculum, pair_output_with_target
from cl_ad.samples import Samples
from cl_ad.strategies import Round, Strategy, compute_class_probabilities, match_pace

__all__ = [
    "ConvNet",
    "Curriculum",
    "Model",
    "Round",
    "Samples",
    "Strategy",
    "TrainConfig",
    "VolumeDataset",
    "VolumeOptions",
    "build_dataset",
    "build_prior_curriculum",
    "build_residual_curriculum",
    "build_robust_curriculum",
    "compare",
    "compute_class_probabilities",
    "export_model",
    "fit_final_model",
    "in_order",
    "load_dataset",
    "load_model",
    "losses",
    "match_pace",
    "pair_output_with_target",
    "predict",
    "run_study",
    "samples",
    "self_paced",
    "self_paced_curriculum",
    "write_phantom",
]
