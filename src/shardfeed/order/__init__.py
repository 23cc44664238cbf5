"""Which samples come when: integer maths, with no I/O. Private."""
