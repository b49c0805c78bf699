"""The user's own modules: which they are, which of their files travel, and what the script has changed in them."""
