# `make docs` gathers the pages with docs/site/gather.py, and then Zensical builds them from this.
site_name: pyfactor
docs_dir: build/pages
site_dir: build/site
# So that the site also works from the disk, with no server.
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - gradients.md
      - migrating.md
      - torch.md
      - operators.md
      - fixed-points.md
      - sectors.md
      - devices.md
      - quimb.md
      - other-codes.md
      - julia.md
      - check.md
  - Reference:
      - At a glance: reference.md
      - api/qr-and-lq.md
      - api/singular-values.md
      - api/null-spaces.md
      - api/eigenvalues.md
      - api/operators-and-products.md
      - api/fixed-points.md
      - api/other-functions.md
      - api/truncation.md
      - api/derivatives-and-options.md
      - api/other-libraries.md
  - Background:
      - performance.md
      - mathematics.md
      - architecture.md
      - source/CONTRIBUTING.md

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            line_length: 80
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
