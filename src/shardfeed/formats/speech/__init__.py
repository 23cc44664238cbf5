"""Speech corpora: from a path to a table of utterances, and to where each one's payload lies.

`opening` is the way in. Each module of `layouts` claims files and lists their `rows`. `listing`
writes those to the index that `table` reads, and `places` adds what only the payloads' own files
can tell, for `payload`. Stored mels and audio take the same way.
"""
