"""A job's parent on each node, and its slots. The parent runs none of the user's code, and each slot is a process."""
