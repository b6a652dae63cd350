site_name: s2anet
site_description: Find rotated objects in aerial images
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - tools/manual.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Start:
      - install.md
      - tutorial.md
      - dota.md
      - migrating.md
  - Data:
      - data.md
      - formats.md
      - labeling.md
      - data-tools.md
  - Train and score:
      - training.md
      - gpu-training.md
      - family.md
      - checkpoints.md
      - scoring.md
      - heading.md
  - Predict:
      - predicting.md
      - export.md
      - speed.md
  - Build on it:
      - model.md
      - extending.md
      - mmdet.md
      - ops.md
  - Help:
      - troubleshooting.md
      - limitations.md
      - glossary.md
      - compatibility.md
  - Reference:
      - commands.md
      - api.md
      - benchmarks.md
      - gpu.md
