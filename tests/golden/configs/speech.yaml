utterances: mel/manifest.parquet
root: mel
columns: {transcript: transcript}
tokenizer: tokenizer.json
normalize: none
max_frames: 60
max_tokens: 3
too_long: truncate
mel_dtype: float32
splits: 80,20
by: language
weights: {en: 8, no: 1, de: 1}
temperature: 2
frame_budget: 256
batch_size: 6
pad_multiple: 8
