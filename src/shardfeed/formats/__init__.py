"""One module a file format: where its samples lie, and how to write it. Private."""
