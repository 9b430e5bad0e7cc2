"""The CNN study's part of the report. Only `definitions` imports JAX."""

# Every run imports `definitions`, and only a report needs matplotlib.
__lazy_modules__ = ["cl_ad.report.reporter"]

from cl_ad.report.reporter import REPORTER

__all__ = ["REPORTER"]
