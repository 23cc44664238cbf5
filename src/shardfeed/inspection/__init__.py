"""What the commands compute about data and runs, as plain values. `cli/` prints them."""
