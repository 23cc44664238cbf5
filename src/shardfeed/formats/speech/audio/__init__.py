"""Corpora of audio, for `sf.utterances` and for `prepare speech`.

`discovery` turns paths into sources. `reader` lists a source's rows, with one module for each
layout. `payload` keeps those rows in an index, and `clips` decodes one.
"""
