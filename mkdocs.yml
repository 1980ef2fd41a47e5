site_name: composer_ft
site_description: Exact resume for MosaicML Composer. Run the same command again, get the same model.
strict: true
use_directory_urls: false  # so that site/index.html also opens without a server

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Installation: install.md
  - How resuming works: how-resuming-works.md
  - Guides:
      - guides/composer.md
      - guides/fits.md
      - guides/data.md
      - guides/state.md
      - guides/changes.md
      - guides/checkpoints.md
      - guides/preemption.md
      - guides/unattended.md
      - guides/ranks.md
      - guides/elastic.md
      - guides/loggers.md
      - guides/notebooks.md
      - guides/curricula.md
      - guides/datasets.md
      - guides/fine-tuning.md
      - guides/batches.md
      - guides/branches.md
      - guides/inspect.md
      - guides/scoring.md
      - guides/testing.md
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/yaml.md
      - reference/formats.md
      - reference/compatibility.md
  - Project:
      - benchmarks.md
      - development.md

exclude_docs: hooks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site fetches nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [style.css]

hooks:
  - docs/hooks/home_page.py
  - docs/hooks/yaml_reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/hooks/docstring_examples.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

markdown_extensions:
  - admonition
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
