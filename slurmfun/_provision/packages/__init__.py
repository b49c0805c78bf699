"""What `packages=` asks for, and the lock that it is resolved to. Nothing here runs uv or reaches the cluster."""
