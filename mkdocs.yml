site_name: topicbench
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
exclude_docs: "hooks.py\n__pycache__"
hooks: [docs/hooks.py]
validation:
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false}
nav:
  - index.md
  - installation.md
  - tutorial.md
  - How-to guides: [commands.md, extending.md, external.md, your-data.md, python.md, tables.md, checking.md]
  - Concepts: [protocol.md, metrics.md, significance.md, results.md, self-play.md, datasets.md, glossary.md]
  - Benchmark results: [findings.md, reference.md, speed.md]
  - Models:
      - models.md
      - models/dkrn.md
      - models/ckc.md
      - models/eccf.md
      - models/cg-nar.md
      - models/sgta.md
      - models/tg-crs.md
      - models/upcr.md
      - models/petd.md
      - models/pmi.md
      - models/kernel.md
      - models/mgcg.md
      - models/transformer.md
      - models/kbrd.md
      - models/kgsf.md
      - models/llm.md
      - models/llm-api.md
      - models/ranker.md
      - models/trivial.md
  - Reference: [api.md, cli.md, architecture.md]
