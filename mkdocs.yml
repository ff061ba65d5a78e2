site_name: costep
site_description: Fast distributed optimizers for PyTorch and LibTorch
site_dir: build/site
use_directory_urls: false
hooks: [tools/manual/hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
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
          paths: [python]
          options:
            allow_inspection: false
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [tools/manual/doctests.py]
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Start: [install.md, tutorial-python.md, tutorial-cpp.md]
  - How to:
      - frameworks.md
      - optimizers.md
      - data-parallel.md
      - sharded-models.md
      - local-sgd.md
      - checkpoints.md
      - elastic.md
      - slow-jobs.md
      - cluster.md
      - gpus.md
      - groups.md
      - rpc.md
      - distributed-optimizer.md
  - Concepts:
      - strategies.md
      - how-it-works.md
      - glossary.md
      - performance.md
      - tested.md
      - architecture.md
  - Reference:
      - reference/python.md
      - reference/cpp.md
      - reference/from-pytorch.md
      - reference/optimizers.md
      - reference/wrapper.md
      - reference/averaging.md
      - reference/checkpoint-entries.md
      - reference/collectives.md
      - reference/environment.md
      - reference/errors.md
      - reference/checkpoint-format.md
      - reference/rpc-protocol.md
