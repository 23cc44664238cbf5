"""Paths, bytes, open files, the index cache and object stores. Private."""
