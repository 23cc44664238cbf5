tokens: web/web_train_{1..2}.bin
view: blocks
seq_len: 12
align: 1
end_token: 98
segments: [4, 8]
batch_size: 2
shuffle: no
