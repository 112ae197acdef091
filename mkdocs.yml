# `make docs` builds this site into build/docs. Any warning fails the build.
site_name: packing
site_description: Train Hugging Face language models on packed sequences
site_dir: build/docs
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the theme's own fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins:
  - search:
      separator: '[\s\-.,:=/()\[\]`"]+'  # so that "lr" finds train.lr

hooks:
  - manual/site_hooks.py

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub makes

nav:
  - Home: index.md
  - Guides:
      - guides/chats.md
      - guides/preferences.md
      - guides/pretraining.md
      - guides/rl.md
      - migrating.md
  - Installing: install.md
  - Troubleshooting: troubleshooting.md
  - Data:
      - formats.md
      - images.md
      - stream.md
      - sharing.md
      - inspect.md
  - Training:
      - training.md
      - lora.md
      - objectives.md
      - grpo.md
      - models.md
      - resume.md
      - engine.md
      - own-loop.md
  - Hardware:
      - memory.md
      - speed.md
      - planning.md
      - multi-gpu.md
      - cluster.md
  - Results:
      - outputs.md
      - scoring.md
      - serving.md
  - Reference:
      - config.md
      - commands.md
      - api.md
  - The project:
      - benchmarks.md
      - gpu.md
      - architecture.md
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md
