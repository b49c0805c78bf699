# Build with `mkdocs build --strict -f docs/mkdocs.yml`, or read with `mkdocs serve -f docs/mkdocs.yml`.
site_name: slurmfun
theme: readthedocs

# The README is the home page, and the pages link to the examples. So the source is the whole repository, and MkDocs wants
# the site to be outside its source.
docs_dir: ..
site_dir: /tmp/slurmfun-manual
exclude_docs: |
  /*
  !/README.md
  !/docs/
  !/examples/
  mkdocs.yml
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Guide:
      - docs/guide/first-map.md
      - docs/guide/sweep.md
      - docs/guide/pipeline.md
      - docs/guide/laptop.md
      - docs/guide/service.md
      - docs/guide/failures.md
      - docs/guide/long-training.md
      - docs/guide/whole-nodes.md
      - docs/guide/right-sizes.md
      - docs/migrating.md
      - docs/changelog.md
  - Reference:
      - docs/maps.md
      - docs/options.md
      - docs/failures.md
      - docs/sweeps.md
      - docs/pipelines.md
      - docs/many-short-calls.md
      - docs/slots.md
      - docs/sizes.md
      - docs/warm-workers.md
      - docs/ssh.md
      - docs/environments.md
      - docs/code.md
      - docs/debugging.md
      - docs/wide-and-long.md
      - docs/jobs.md
      - docs/reports.md
      - docs/command-line.md
      - docs/integrations.md
      - docs/hydra.md
      - docs/api.md
  - Background:
      - docs/administrators.md
      - docs/performance.md
      - docs/architecture.md
      - docs/run-directory.md
