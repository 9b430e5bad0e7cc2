"""report.html: one offline page, with its figures and tables as files for a manuscript."""

# A study's reporter imports this package's building blocks, and does not need the pages.
__lazy_modules__ = ["brainpace.report.page", "brainpace.report.validation"]

from brainpace.report.page import write_report
from brainpace.report.validation import write_validation_report

__all__ = ["write_report", "write_validation_report"]
