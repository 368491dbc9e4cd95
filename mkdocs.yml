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
      - guides/formats.md
      - guides/quantizing.md
      - guides/attention.md
      - guides/functions.md
      - guides/training.md
      - guides/emulation.md
      - guides/tensor_cores.md
      - guides/models.md
      - guides/commands.md
      - guides/calibration.md
      - guides/serving.md
      - guides/lossless.md
      - guides/checkpoints.md
      - guides/gguf.md
      - guides/cpu.md
      - guides/kernels.md
      - guides/testing.md
      - guides/migrating.md
  - Reference:
      - measurements.md
      - api.md
      - architecture.md
      - development.md
