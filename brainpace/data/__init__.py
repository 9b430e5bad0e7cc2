"""The cohort table, identifiers, file matching and validation."""
