# `make docs` builds the manual as a site, with Zensical. It first copies the pages and the scripts
# into `docs_dir`. So the same relative links work on the site and in the repository.
site_name: fsdp_ema
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false

nav:
  - Home: README.md
  - Your own loop:
      - docs/guide.md
      - docs/schedules.md
      - docs/checkpoints.md
      - docs/export.md
      - docs/layouts.md
      - docs/stores.md
  - Trainers:
      - Overview: docs/integrations.md
      - docs/transformers.md
      - docs/trl.md
      - docs/lightning.md
      - docs/accelerate.md
      - docs/diffusers.md
      - docs/deepspeed.md
      - docs/torchtitan.md
  - Jobs:
      - docs/teachers.md
      - docs/posthoc.md
      - docs/windows.md
      - docs/lora.md
      - docs/migration.md
      - scripts/README.md
  - Look up:
      - docs/reference.md
      - docs/cli.md
      - docs/troubleshooting.md
      - docs/rules.md
      - docs/reliability.md
      - docs/performance.md
      - docs/versions.md
      - docs/formats.md
      - CHANGELOG.md
  - Inside the package:
      - docs/architecture.md
      - docs/testing.md

theme:
  font: false  # so that the site loads nothing from other hosts
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Only the package itself calls the named methods.
            filters:
              - "!^_"
              - "!^(capture|plan_load|plan_absence|decay_over|options_for|without_secrets)$"
            # The fields of a named tuple are arguments that no signature in the source shows.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
