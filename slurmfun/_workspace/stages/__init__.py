"""Pipelines, in which the calls of one run need the results of others."""
