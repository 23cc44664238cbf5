"""Speech corpora: from a path to a table of utterances, and to where each one's payload lies."""
