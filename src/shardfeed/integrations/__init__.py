"""Glue for training frameworks. Each module imports its own framework, and this package none."""
