site_name: jaxdecode
strict: true
hooks: [docs/site_hook.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  /examples/
  /LICENSE.md
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # So that the site asks nothing of any other host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light }
extra_css: [site.css]

plugins:
  # Splitting at dots and brackets finds `run` in `Batcher.run(...)`.
  - search: { separator: '[\s\-.,:=()\[\]"`/]+' }

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Overview: README.md
  - Tutorial: tutorial.md
  - Guides:
      - Sampling: sampling.md
      - Generation: generation.md
      - Rules: rules.md
      - Grammars: grammars.md
      - Serving: serving.md
      - Reinforcement learning: rl.md
      - Distillation: distillation.md
      - Many devices: distributed.md
      - Engines: engines.md
      - Porting: porting.md
      - Porting from Paddle: porting-paddle.md
  - Reference:
      - API: api.md
      - Examples: examples/index.md
      - Semantics: semantics.md
      - Edge cases: edge-cases.md
      - Command line: cli.md
      - Performance: performance.md
      - Support: support.md
      - Changelog: CHANGELOG.md
  - Contributing:
      - Architecture: architecture.md
      - Building: BUILD.md
