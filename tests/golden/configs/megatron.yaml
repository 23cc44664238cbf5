sources: 30 books/text_document 70 code/text_document
splits: 98,2,0
method: megatron
size: 1e4
seq_len: 8
batch_size: 6
