"""Small token files in every format, written without shardfeed's help."""

import gzip
import struct
from pathlib import Path

import numpy as np

EOS = 50256
MEGATRON_CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "u2": 8, "u4": 9, "u8": 10}


def random_documents(count, longest=60, *, seed=0, eos=EOS):
    """Documents of 1 to `longest` tokens. Each ends on `eos`, and its other ids are below that."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, longest, count)
    return [np.append(rng.integers(4, eos, length), eos) for length in lengths]


def joined(documents, dtype="uint16"):
    return np.concatenate([np.asarray(one, np.int64) for one in [[], *documents]]).astype(dtype)


def write_bin(path, tokens, dtype="uint16"):
    Path(path).write_bytes(np.asarray(tokens).astype(dtype).tobytes())
    return Path(path)


def write_counting(folder, lengths, dtype="uint32"):
    """`.npy` shards whose ids count up through all of them, so that an id tells its place."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    first = 0
    for number, length in enumerate(lengths):
        np.save(folder / f"shard_{number}.npy", np.arange(first, first + length).astype(dtype))
        first += length
    return folder


def write_sparse(path, size, tokens_at=(), dtype="uint16"):
    """A headerless file of zeros that takes no room, but for `{token offset: ids}`."""
    with open(path, "wb") as file:
        file.truncate(size)
        for offset, ids in dict(tokens_at).items():
            file.seek(offset * np.dtype(dtype).itemsize)
            file.write(np.asarray(ids, dtype).tobytes())
    return Path(path)


def write_llmc(path, tokens, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:3] = (*{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(tokens))
    Path(path).write_bytes(header.tobytes() + np.asarray(tokens).astype(dtype).tobytes())
    return Path(path)


def write_megatron(prefix, documents, dtype="uint16", *, sequence_length=None, fairseq=False):
    """A document is one sequence, or with `sequence_length` as many as it needs."""
    lengths, bounds = [], [0]
    for document in documents:
        whole, rest = divmod(len(document), sequence_length or len(document) + 1)
        lengths += [sequence_length] * whole + [rest] * bool(rest or not sequence_length)
        bounds.append(len(lengths))
    dtype = np.dtype(dtype)
    pointers = np.cumsum([0, *lengths], dtype="<i8")[:-1] * dtype.itemsize
    index = struct.pack("<9sQBQ", b"MMIDIDX\0\0", 1, MEGATRON_CODES[dtype.str[1:]], len(lengths))
    index += b"" if fairseq else struct.pack("<Q", len(bounds))
    index += np.array(lengths, "<i4").tobytes() + pointers.tobytes()
    index += b"" if fairseq else np.array(bounds, "<i8").tobytes()
    Path(f"{prefix}.idx").write_bytes(index)
    write_bin(f"{prefix}.bin", joined(documents, dtype), dtype)
    return Path(prefix)


def write_datatrove(path, documents, dtype="uint16"):
    ends = np.cumsum([len(document) for document in documents], dtype="<u8")
    Path(f"{path}.index").write_bytes(ends.tobytes())
    Path(f"{path}.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{ends[-1]}\n")
    return write_bin(path, joined(documents, dtype), dtype)


def write_dolma(path, documents, dtype="uint16"):
    edges = np.cumsum([0, *map(len, documents)])
    rows = [
        f'{edges[i]},{edges[i + 1]},"id,{i}",in.json,{i + 1}\r\n' for i in range(len(documents))
    ]
    Path(path).with_suffix(".csv.gz").write_bytes(gzip.compress("".join(rows).encode()))
    return write_bin(path, joined(documents, dtype), dtype)
