"""Reading a run's results, arguments and files, from its directory or from its mirror."""
