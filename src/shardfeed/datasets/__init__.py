"""Token views, utterances and mixes: from samples to reads. Private."""
