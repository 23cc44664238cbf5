"""One module for each way of storing utterances: the files that it claims, and their rows.

They are imported at every start, so they take PyArrow from `_lazy`.
"""
