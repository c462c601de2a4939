# The tools come from .venv, so they have CI's versions. CONTRIBUTING.md sets it up.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
      - {id: imports, name: import layers, entry: .venv/bin/lint-imports, language: system, types: [python], pass_filenames: false}
      - id: configuration-page
        name: docs/configuration.md
        entry: .venv/bin/python scripts/configuration_page.py
        language: system
        files: ^megatron_rl/config/
        pass_filenames: false
