site_name: SiamEdge
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - export.md
      - own-model.md
      - pytorch-modules.md
      - calibration.md
      - tracking.md
      - integration.md
      - verification.md
      - evaluation.md
      - jetson.md
      - raspberry-pi.md
      - porting.md
      - training.md
  - Reference:
      - commands.md
      - api.md
      - file-formats.md
      - datasets.md
      - bundle.md
      - glossary.md
      - measurements.md
  - Explanation:
      - how-it-works.md
      - architecture.md
