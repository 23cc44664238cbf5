"""Token corpora and their views."""
