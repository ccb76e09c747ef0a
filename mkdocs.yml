site_name: sparseframe
theme: readthedocs
strict: true
exclude_docs: "*.py*"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Guides:
      - guides/embeddings.md
      - guides/classifiers.md
      - guides/pictures.md
      - guides/speech.md
  - language-models.md
  - convolutions.md
  - optimizing.md
  - choosing.md
  - pipelines.md
  - tasks.md
  - python.md
  - shrinking.md
  - quality.md
  - precision.md
  - fusion.md
  - activations.md
  - embeddings.md
  - masks.md
  - training.md
  - autograd.md
  - checkpoints.md
  - inspecting.md
  - migrating.md
  - tutorial.md
  - plugins.md
  - kernels.md
  - reference.md
  - benchmarks.md

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: sphinx
            extensions: [docs/fence_examples.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
