site_name: dyvec-tl
docs_dir: .
site_dir: ../runs/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Home: index.md
  - tutorial.md
  - glossary.md
  - Reference:
      - tasks.md
      - fitting.md
      - circuits.md
      - interventions.md
      - models.md
      - evaluation.md
      - analysis.md
      - studies.md
      - formats.md
  - results.md
  - api.md
  - architecture.md
  - changelog.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_style: google
            heading_level: 3
            inherited_members: true
            filters: ["!^_", "!^model_"]
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
hooks: [.api.py]
extra_css: [tables.css]
