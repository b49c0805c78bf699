"""Decisions about several runs. Each takes their views, and gives requests."""
