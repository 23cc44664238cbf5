seq_len: 32
view: pack
pad_id: 1
sources:
  web:
    tokens: {train: "web/*_train_*.bin", val: web/web_val_0.bin}
    dtype: uint16
    eos: 99
    weight: 0.5
  books: &cut
    tokens: books/text_document
    view: rows
    stored_pad: 0
    splits: {train: 9, val: 1}
    split_by: document
    weight: 0.25
  code:
    <<: *cut
    tokens: [code/text_document.bin]
    view: windows
    stored_pad:
schedule:
  1_0: {web: 1, books: 0, code: 3}
batch_size: 3
fields: [hf, source_ids]
shuffle: local
drop_last: false
rank: 1
world_size: 2
prefetch: 2
threads: 1
