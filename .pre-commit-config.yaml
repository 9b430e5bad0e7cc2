# The hooks run the versions in uv.lock, as .ci/run does. Install them with: uv run pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: uv run ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: uv run mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: uv run lint-imports
        language: system
        types: [python]
        pass_filenames: false
      - id: api-reference
        name: API reference
        entry: uv run python docs/generate_api.py
        language: system
        files: ^(brainpace|cl_ad|rvfl_plus|docs)/.*\.py$
        pass_filenames: false
