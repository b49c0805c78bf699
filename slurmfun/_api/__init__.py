"""The handles that users hold. They ask a run's supervisor, and unpickle on the caller's thread."""
