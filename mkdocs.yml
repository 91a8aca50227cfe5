# The manual as a site. `mkdocs serve` shows it, and `mkdocs build --strict` checks it.
site_name: jaxopt_kernels
site_description: Optax-compatible optimizers on native in-place kernels
site_dir: build/site
hooks: [docs/site/root_pages.py]
exclude_docs: site/

theme:
  name: material
  font: false  # The site loads nothing from elsewhere.
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py]
            allow_inspection: false  # It reads the sources, so the site builds without the kernels.
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Guides:
      - optax.md
      - fine-tuning.md
      - muon.md
      - fuse.md
      - embeddings.md
      - precision.md
      - scaling.md
      - offload.md
      - explain.md
      - peers.md
  - Reference:
      - api.md
      - installing.md
      - cuda.md
      - formats.md
      - benchmarks.md
  - Developing:
      - contributing.md
      - architecture.md
      - extending.md
