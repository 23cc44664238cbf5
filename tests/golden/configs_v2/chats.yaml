tokens: chats.parquet
column: ids
mask: learnt
where: score >= 2 and length > 3
view: pack
too_long: truncate
document_multiple: 4
seq_len: 32
batch_size: 2
fields: [packed, seq_lengths]
