"""The helper's part of the cache: finding earlier runs, checking what their calls depended on, and copying results."""
