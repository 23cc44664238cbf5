"""Speech corpora: from a path to a table of utterances, and to where each one's payload lies.

`opening` is the way in, and `corpus` and `table` are what it gives. The package `audio` reads
audio. `mels` reads stored spectrograms, with `sources`, `manifests`, `shards` and `indexing`.
"""
