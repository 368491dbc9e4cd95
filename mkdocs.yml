site_name: numfmt
site_description: Exact low-precision number formats for JAX
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
extra_css: [tables.css]
markdown_extensions:
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: { warn_unknown_params: false }
nav:
  - Tour: index.md
  - choosing.md
  - Guides:
      - formats.md
      - quantizing.md
      - training.md
      - models.md
      - commands.md
      - calibration.md
      - serving.md
      - lossless.md
      - checkpoints.md
      - cpu.md
      - kernels.md
      - testing.md
      - migrating.md
  - Reference:
      - measurements.md
      - api.md
      - architecture.md
      - development.md
