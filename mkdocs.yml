site_name: nnassay
site_description: Test claims about neural networks, with the controls that a strict reviewer would ask for.
# Pages then link to files, so the built site also opens from a folder, with no server.
use_directory_urls: false

theme:
  name: material
  # The theme's own fonts would come from the network.
  font: false
  palette:
    primary: white
    accent: blue
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
extra_css: [manual.css]

nav:
  - Start: index.md
  - Assays:
      - Your own experiment: experiment.md
      - Steer: steer.md
      - Graft a task vector: graft.md
      - Graft activations: graft-activations.md
      - Audit: audit.md
      - Forecast: forecast.md
      - Gradients: gradients.md
      - Match: match.md
      - Reliance: reliance.md
      - Compare and plan: compare.md
  - Reference:
      - Terms: terms.md
      - How claims are judged: verdicts.md
      - The run folder: runs.md
      - Input files: files.md
      - Language models: language-models.md
      - Capturing and editing: sites.md
      - Workers and clusters: cluster.md
      - Speed: speed.md
      - Faults: faults.md
      - Python API: api.md
  - Studies:
      - graft-lm: study-graft-lm.md
      - graft-toy: study-graft-toy.md
      - audit: study-audit.md
      - forecast: study-forecast.md
      - floating-point: study-floating-point.md
      - store: study-store.md
      - verdicts: study-verdicts.md
  - Development:
      - Architecture: architecture.md
      - Extending: extending.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            # Tables of arguments are too wide for a phone.
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
