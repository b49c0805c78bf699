"""The run directory's format. docs/run-directory.md describes it for people."""
