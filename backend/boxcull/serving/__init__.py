"""Triton models, the repository generator and the server launcher."""
