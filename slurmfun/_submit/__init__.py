"""What `map` and an executor do on the caller's thread: checking the input, and capturing it as a run's files."""
