"""The study file, the public code lists and the error type."""
