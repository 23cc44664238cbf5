tokens: web/
split: train
bos: 99
vocab_size: 100
seq_len: 16
batch_size: 4
fields: packed
seed: 7
