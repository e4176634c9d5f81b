site_name: fewshot
site_description: Few-shot learning and meta-learning on PyTorch Lightning
strict: true
use_directory_urls: false
exclude_docs: results/
hooks: [scripts/site_hooks.py]
watch: [README.md, CHANGELOG.md, fewshot, datamodules]
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - concepts.md
  - Tutorials:
      - Compare two methods: tutorials/compare-methods.md
      - Write a method: tutorials/write-a-method.md
      - Label your own data: tutorials/label-your-data.md
  - Baselines:
      - results.md
      - runs.md
      - data.md
      - methods.md
      - Regression and groups: regression.md
      - reinforcement.md
      - cluster.md
  - Research:
      - own-method.md
      - lightning.md
      - learn2learn.md
      - experiments.md
      - performance.md
  - Your data:
      - Labelling: labelling.md
      - classifier.md
      - tables.md
      - own-data.md
  - API reference:
      - api/methods.md
      - api/networks.md
      - api/estimators.md
      - api/extending.md
      - api/sources.md
  - The project:
      - contributing.md
      - architecture.md
      - changelog.md
