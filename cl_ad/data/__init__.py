"""Image files to validated, cached volumes."""
