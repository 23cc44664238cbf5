sources:
  read: {utterances: mel/shard_000.tar, by: language}
  talk: {utterances: mel/shard_001.tar}
weights: {read/de: 1, read/en: 2, read/no: 3, talk: 4}
normalize: none
batch_size: 4
pad_to: 100
