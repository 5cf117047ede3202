# `mkdocs serve` shows the manual, and `mkdocs build` writes it to site/.
site_name: crucible_hydra
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - recipes.md
      - migrating.md
  - Train:
      - configuration.md
      - data.md
      - methods.md
      - agents.md
      - evaluation.md
      - sweeps.md
      - stages.md
  - Choose and use:
      - checkpoints.md
      - deciding.md
      - using.md
      - deployment.md
      - tracking.md
  - Where it runs:
      - services.md
      - local-service.md
  - Reference:
      - keys.md
      - commands.md
      - python-api.md
      - guarantees.md
      - performance.md
      - architecture.md
