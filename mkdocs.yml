# Built by Zensical: `make docs`.
site_name: qfleet
site_dir: build/site

theme:
  font: false  # Use system fonts, so that pages request nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

nav:
  - Getting started: [index.md, installation.md, tutorial.md, migrating.md]
  - Guides:
      - running.md
      - configs.md
      - environments.md
      - scaling.md
      - algorithms.md
      - custom-algorithms.md
      - demonstrations.md
      - callbacks.md
      - policies.md
      - reports.md
      - clusters.md
      - faults.md
      - troubleshooting.md
  - Reference: [settings.md, metrics.md, run-directory.md, api.md, extension-api.md, glossary.md]
  - Project: [performance.md, results.md, architecture.md, contributing.md]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
