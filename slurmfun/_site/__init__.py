"""The helper process, and the pipe and SSH channels that reach it."""
