# `make docs` builds the manual into site/, and `make docs-serve` shows it in a browser.
site_name: marin-assets
site_description: Reproducible language-model pipelines as versioned Dagster assets

# The site loads nothing from another host, so it has no web fonts and no repo_url, whose stars the theme would fetch.
theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light colours}

extra_css: [site.css]

plugins:
  # Words also end at punctuation, so that a search finds a name inside a call.
  - search: {separator: '[\s\-,:=()\[\]{}"/]+|\.(?!\d)'}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works on the site and in the repository.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

# A strict build fails on any of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - install.md
      - concepts.md
      - troubleshooting.md
      - from-marin.md
  - Tutorials:
      - tutorials/pretrain.md
      - tutorials/chat-model.md
      - tutorials/curate-a-crawl.md
      - tutorials/ablation.md
      - tutorials/cluster.md
  - Guides:
      - Runs and artifacts:
          - running.md
          - artifacts.md
          - code-hash.md
          - history.md
          - dagster.md
          - automation.md
          - templates.md
      - Data:
          - data.md
          - curation.md
          - chats.md
      - Training:
          - training.md
          - models.md
          - post-training.md
      - Research:
          - sweeps.md
          - branches.md
          - scaling.md
          - tracing.md
          - notebooks.md
      - Using a model:
          - evaluation.md
          - serving.md
          - publishing.md
      - Hardware and clusters:
          - devices.md
          - buckets.md
          - clusters.md
          - slurm.md
          - deploying.md
          - faults.md
  - Reference:
      - All names: api.md
      - Command line: reference/commands.md
      - Python:
          - Handles and runs: reference/handles.md
          - Resources: reference/resources.md
          - Data: reference/data.md
          - Curation and speech: reference/curation.md
          - Training: reference/training.md
          - Research: reference/research.md
          - Models: reference/models.md
          - Evaluation: reference/evaluation.md
          - Layers: reference/layers.md
          - Marin's older names: reference/compat.md
  - About:
      - limits.md
      - benchmarks.md
      - architecture.md
