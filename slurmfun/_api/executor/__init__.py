"""The executor, its futures and its runs."""
