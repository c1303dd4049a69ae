# Quarto's settings. build_site.py fills in "the reading path", "the slides", and the notebooks of each "folder/".
project:
  type: website
  output-dir: ../_docs

format:
  html:
    theme: [cosmo, docs/site.scss]
    toc: true
    code-overflow: wrap
    html-math-method: mathml  # needs no script from the network
    grid:
      sidebar-width: 270px
      body-width: 1000px
      margin-width: 200px

website:
  title: mqsmot
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - text: Start here
        href: index.md
      - the reading path
      - text: Map of the two texts
        href: docs/map.md
      - section: Guides
        contents: [nbs/guides/]
      - section: Course
        contents: [docs/course.md, the slides]
      - section: Manual
        contents: [docs/commands.md, docs/data.md, docs/training.md, docs/configuration.md, docs/reproducing.md,
          docs/full-scale.md, docs/performance.md, docs/departures.md, docs/contributing.md,
          mqsmot/assets/MODEL_CARD.md, CHANGELOG.md]
      - section: Results
        contents: [results/index.md, nbs/experiments/]
      - section: The other notebooks
        contents:
          - {section: Basics, contents: [nbs/]}
          - {section: Backends, contents: [nbs/backends/]}
          - {section: Data, contents: [nbs/data/]}
          - {section: Motion, contents: [nbs/motion/]}
          - {section: Model, contents: [nbs/model/]}
          - {section: Variants, contents: [nbs/model/variants/]}
          - {section: Published detectors, contents: [nbs/model/published/]}
          - {section: Tracking, contents: [nbs/tracking/]}
          - {section: Training, contents: [nbs/training/]}
          - {section: Evaluation, contents: [nbs/evaluation/]}
          - {section: Lab, contents: [nbs/lab/]}
          - {section: Measurements, contents: [nbs/measurements/]}
