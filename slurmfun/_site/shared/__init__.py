"""The helper's side of what runs share in a work directory: uploaded files, and environments."""
