"""The follow-up jobs that drive unattended runs."""
