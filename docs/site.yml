project:
  type: website
  output-dir: ../_docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    html-math-method: mathml  # needs no script from the network
    grid:
      body-width: 1000px

website:
  title: mqsmot
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - text: Start here
        href: index.md
      - section: Guides
        contents: nbs/guides/*.ipynb
      - section: Manual
        contents: [docs/commands.md, docs/data.md, docs/training.md, docs/configuration.md, docs/reproducing.md,
          docs/full-scale.md, docs/performance.md, docs/departures.md, docs/contributing.md,
          mqsmot/assets/MODEL_CARD.md, CHANGELOG.md]
      - text: Results
        href: results/index.md
      - section: Basics
        contents: nbs/*.ipynb
      - section: Data
        contents: nbs/data/*.ipynb
      - section: Motion
        contents: nbs/motion/*.ipynb
      - section: Model
        contents: nbs/model/*.ipynb
      - section: Tracking
        contents: nbs/tracking/*.ipynb
      - section: Training
        contents: nbs/training/*.ipynb
      - section: Evaluation
        contents: nbs/evaluation/*.ipynb
      - section: Lab
        contents: nbs/lab/*.ipynb
      - section: Measurements
        contents: nbs/measurements/*.ipynb
      - section: Experiments
        contents: nbs/experiments/*.ipynb
