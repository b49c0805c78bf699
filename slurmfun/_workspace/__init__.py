"""Many runs: creating and finding them, and all that happens between them."""
