"""The loop thread, the monitor, and the pure decisions that drive a run."""
