"""RVFL+ networks, their self-paced cascade (Zhang, Peng, Xue et al.), and a connectome pipeline."""

# Resolved on first use, so that `--help` never imports JAX. Python 3.12 imports them eagerly.
__lazy_modules__ = [
    "rvfl_plus",
    "rvfl_plus.api",
    "rvfl_plus.config",
    "rvfl_plus.data.loading",
    "rvfl_plus.data.options",
    "rvfl_plus.estimators.classifiers",
    "rvfl_plus.estimators.regressors",
    "rvfl_plus.estimators.transformers",
    "rvfl_plus.export",
    "rvfl_plus.prediction",
]

from rvfl_plus import synthetic
from rvfl_plus.api import compare, fit_final_model, run_study
from rvfl_plus.config import PipelineConfig
from rvfl_plus.data.loading import ConnectomeDataset, build_dataset, load_dataset
from rvfl_plus.data.options import ConnectivityOptions
from rvfl_plus.estimators.classifiers import (
    CascadedRVFLPlusClassifier,
    ELMClassifier,
    KernelRVFLPlusClassifier,
    RVFLClassifier,
    RVFLPlusClassifier,
    SelfPacedCascadeClassifier,
)
from rvfl_plus.estimators.regressors import RVFLPlusRegressor, RVFLRegressor
from rvfl_plus.estimators.transformers import Connectivity, MRMRSelector, TTestSelector
from rvfl_plus.export import export_model
from rvfl_plus.prediction import Model, load_model, predict

__all__ = [
    "CascadedRVFLPlusClassifier",
    "Connectivity",
    "ConnectivityOptions",
    "ConnectomeDataset",
    "ELMClassifier",
    "KernelRVFLPlusClassifier",
    "MRMRSelector",
    "Model",
    "PipelineConfig",
    "RVFLClassifier",
    "RVFLPlusClassifier",
    "RVFLPlusRegressor",
    "RVFLRegressor",
    "SelfPacedCascadeClassifier",
    "TTestSelector",
    "build_dataset",
    "compare",
    "export_model",
    "fit_final_model",
    "load_dataset",
    "load_model",
    "predict",
    "run_study",
    "synthetic",
]
