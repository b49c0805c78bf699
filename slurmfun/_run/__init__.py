"""One run: its supervisor, which keeps its state up to date and carries out what the core decides, and its files."""
