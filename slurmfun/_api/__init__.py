"""The handles that users hold. They ask the engine, and unpickle on the caller's side."""
