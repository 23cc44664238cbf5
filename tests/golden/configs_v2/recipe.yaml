sources:
  web:
    tokens: {train: web/web_train_1.bin, val: web/web_val_0.bin}
    extended: [{train: web/web_train_2.bin}]
    eos: 99
    weight: 2
  text:
    weight: 3
    temperature: 2
    splits: 9,1
    sources:
      books: books/text_document
      code: {tokens: code/text_document}
map: golden_edits:reverse
unit: tokens
size: 24K tokens
max_passes: {text/code: 0.5}
schedule:
  0.4K tokens: {web: 1, text: 4}
seq_len: 16
fold_to: 8
batch_size: {0: 2, 100 tokens: 4}
workers: 1
skip_bad: true
fields: [lm, source_ids, seeds]
