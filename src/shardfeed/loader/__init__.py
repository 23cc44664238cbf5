"""Ranks, epochs, state, prefetch, buffers and devices. Private."""
