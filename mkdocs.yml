site_name: farfield
site_description: A feature store and pipeline for out-of-distribution detection
strict: true
use_directory_urls: false
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
hooks: [scripts/site_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, farfield]

theme:
  name: material
  font: false  # so that the site fetches nothing
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            docstring_section_style: list
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Home: index.md
  - Learn:
      - Tutorial: tutorial.md
      - Concepts: concepts.md
  - How to:
      - Audit a data set: audit.md
      - Compare detectors: comparing.md
      - Deploy a detector: deploying.md
      - Watch new images: monitoring.md
      - Learn from reviews: reviews.md
      - Cache features: features.md
      - Run on a schedule or a cluster: operations.md
      - Train with anchors: anchoring.md
      - Come from OpenOOD or pytorch-ood: migrating.md
  - Reference:
      - The study file: study-file.md
      - Data sets: data.md
      - Labels: labels.md
      - Networks: networks.md
      - Commands: commands.md
      - Python: python.md
      - API: api.md
      - Methods: methods.md
      - The store: store.md
  - Evidence:
      - Results: results.md
      - The papers' claims: papers.md
      - Performance: performance.md
  - Project:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Release notes: changelog.md
