"""Recognises files that are not bare token ids, though they may be named like them."""

import io
import re
import struct
import zlib
from contextlib import suppress
from itertools import islice

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.arrow_messages import is_arrow
from shardfeed.formats.tokens.look import Look

_UNPACK = "Unpack it"
_RESAVE = "Load it with the library that wrote it, and store the ids with np.save"
_NOT_IDS = "Choose the token files with split= or a pattern"

# A pattern for the file's first bytes, what such a file is, and the remedy. Every pattern fixes
# about four bytes or more, so that ids match by chance less than once in a billion files.
_SIGNATURES = (
    (rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\2\4]", "compressed with gzip", _UNPACK),
    (rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", "compressed with zstd", _UNPACK),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ\0|\x5d\0\0.{2}\xff{8}", "compressed with xz or LZMA", _UNPACK),
    (rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "compressed with LZ4", _UNPACK),
    (rb"\xff\x06\0\0sNaPpY", "compressed with Snappy", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "a 7z or RAR archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive, as torch.save and np.savez write", _RESAVE),
    (rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", "a pickle from torch.save", _RESAVE),
    (rb"\x80[\4\5]\x95.{3}\0{5}|\x80[\2\3]c(numpy|torch)", "a pickle", _RESAVE),
    (rb".{4}\0{4}\{[\s\"}][ -~]{8}", "a safetensors file", _RESAVE),
    (rb"(.{512}|.{1024})?\x89HDF\r\n\x1a\n", "an HDF5 file", _RESAVE),
    (rb"LITPKDS", "a lit-gpt packed dataset, which has a header", _RESAVE),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file", _RESAVE),
    (rb"FEA1|Obj\x01|ORC\x0a|PARE", "a Feather 1, Avro, ORC or encrypted Parquet table", _RESAVE),
    (rb"SQLite format 3|.{8}DUCK|.{16}\xde\xc0\xef\xbe", "a database", _RESAVE),
    (rb"LDFZ01\0\0", "a LitData chunk", "Put the index.json that lists it beside it"),
    (rb"MMIDIDX\0\0|TNTIDX\0\0", "a Megatron index", "Open the .bin that it describes"),
    (rb"GGUF|lmgg|tjgg", "a GGUF or GGML model", _NOT_IDS),
    (rb"\x89PNG|\xff\xd8\xff[\xe0\xe1].{2}(JFIF|Exif)|GIF8[79]a", "an image", _NOT_IDS),
    (rb"RIFF|fLaC|OggS|ID3[\2-\4]\0|.{4}ftyp", "audio or video", _NOT_IDS),
    (
        rb"\xff\xfe([\t\n\r -~]\0){16}",
        "text in UTF-16",
        "Tokenize it with `shardfeed prepare text`",
    ),
    (rb"\x7fELF|%PDF-", "a program or a PDF", _NOT_IDS),
)
_SIGNATURE = re.compile(
    b"|".join(b"(?P<_%d>%s)" % (i, one[0]) for i, one in enumerate(_SIGNATURES)), re.S
)
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".unfinished", ".aria2")
_ERROR_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<!doctype html|<html|<\?xml[^>]*>\s*<error"
    rb"|\{\s*\"(error\w*|message|detail)\""
    rb"|[ -~]{0,60}(not found|access denied|forbidden|unauthorized|invalid username)[ -~]*\s*$)",
    re.IGNORECASE,
)
_PICKLE_START = re.compile(rb"\x80[\2-\5]|[\]}]q|\([ldIKMJL(\]}cXV]|c[\w.]+\n")
_PICKLED_BYTES = re.compile(rb"\x80[\3-\5][B\x8e\x96].*(q\0|\x94)\.", re.S)
_PYTHON_NAME = re.compile(r"[A-Za-z_][\w.]{3,} [A-Za-z_][\w.]{2,}", re.A)
_MANY_INSTRUCTIONS = 64  # of a pickle; one byte in four is a valid one
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f\x7f]")
_FLOAT_EXPONENTS = bytes([0, 0x80, *range(0x30, 0x4A), *range(0xB0, 0xCA)])  # a float's last byte
_SHORTEST_TEXT = 24  # bytes, in UTF-8
_SHORTEST_OTHER_TEXT = 1024
_FEWEST_OFFSETS = 8
_LONGEST_ERROR_PAGE = 1 << 20


def refuse_foreign(look: Look) -> None:
    """Raise if the file is recognisably something else than bare ids, whatever dtype was given."""
    refuse_error_page(look)
    if verdict := _by_signature(look) or _by_structure(look) or _as_text(look):
        what, remedy = verdict
        raise DataError(f"{look.file} is {what}, not bare token ids. {remedy}.")


def refuse_error_page(look: Look) -> None:
    """Raise if the file is what a server sends in place of the one that was asked for."""
    short = look.file.size < _LONGEST_ERROR_PAGE
    if short and _ERROR_PAGE.match(look.head) and not _CONTROL.search(look.head):
        raise DataError(
            f"{look.file} is a web page or a server's error ({_opening(look)}), not the data. "
            "Download it again."
        )


def _by_signature(look: Look) -> tuple[str, str] | None:
    if look.name.endswith(_UNFINISHED):
        return "an unfinished download", "Finish it, or leave it out of the pattern"
    if match := _SIGNATURE.match(look.head):
        return _SIGNATURES[int(str(match.lastgroup)[1:])][1:]
    if is_arrow(look.head) or look.head.startswith(b"PAR1"):
        return "an Arrow or Parquet table", "End its name in .arrow or .parquet"
    if look.data.endswith(b"LANC"):
        return "a Lance table", _RESAVE
    return None


def _by_structure(look: Look) -> tuple[str, str] | None:
    """Formats with no magic number, or a short one, whose headers can be checked."""
    head, size = look.head, look.file.size
    if len(head) < 16:
        return None
    count, first, checksum, stored = struct.unpack_from("<4I", head)
    if 8 + 4 * count <= min(first, size) and _is_offset_table(look, count):
        return "an MDS shard or a LitData chunk", "Keep its name, and its index.json beside it"
    if first == 0 and 0 < count < size and checksum == _masked_crc32c(head[:8]):
        return "a TFRecord file", _RESAVE
    if head[0] in (2, 5) and head[1] == 1 and stored == size:
        return "compressed with Blosc, as Zarr's chunks are", _RESAVE
    if look.data.endswith(b".") and _PICKLE_START.match(head) and _is_pickle(look):
        return "a pickle", _RESAVE
    if head[:2] in (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda") and _is_zlib(look):
        return "compressed with zlib", _UNPACK
    if _are_floats(look.data, 4) or _are_floats(look.data, 8):
        return "an array of floats", _NOT_IDS
    return None


def _is_offset_table(look: Look, count: int) -> bool:
    """Whether the file starts with a count and that many rising offsets, and then its size."""
    table = np.frombuffer(look.head, "<u4", min(count + 1, len(look.head) // 4 - 1), 4)
    if count == 0 or (table[1:] < table[:-1]).any() or table[-1] > look.file.size:
        return False
    if count < _FEWEST_OFFSETS and table[-1] != look.file.size:  # so few ids may rise by chance
        return False
    start = 8 + 4 * count  # LitData's items start here, and MDS's configuration
    return (
        bool(table[0] == start)
        or look.file.read(start, min(8, look.file.size - start)) == b'{"column'
    )


def _masked_crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_pickle(look: Look) -> bool:
    """Whether more of the file parses as a pickle than ids would by chance. Nothing is run.

    Protocols 0 and 1 have no mark at their start, so they need more evidence than later ones.
    """
    import pickletools

    stream, names = io.BytesIO(look.head), []
    with suppress(ValueError, DeprecationWarning):  # the latter is about escapes in a string
        for opcode, argument, _ in islice(pickletools.genops(stream), _MANY_INSTRUCTIONS):
            if opcode.name == "GLOBAL" and _PYTHON_NAME.fullmatch(str(argument)):
                return True
            names.append(opcode.name)
    if names[:1] == ["PROTO"]:
        return len(names) >= 5 or bool(_PICKLED_BYTES.fullmatch(look.data))
    whole = len(names) >= 5 and names[-1] == "STOP" and stream.tell() == look.file.size
    return whole or len(names) == _MANY_INSTRUCTIONS


def _is_zlib(look: Look) -> bool:
    stream = zlib.decompressobj()
    try:
        return bool(stream.decompress(look.head)) and (
            stream.eof or len(look.head) < look.file.size
        )
    except zlib.error:
        return False


def _are_floats(data: bytes, width: int) -> bool:
    """Whether these are floats of ordinary size: of both signs, whole numbers, or any fractions."""
    if len(data) < 256 or data[width - 1 : 64 : width].strip(_FLOAT_EXPONENTS):  # ids end here
        return False
    if data[width - 1 :: width].strip(_FLOAT_EXPONENTS) or len(set(data[width - 2 :: width])) < 16:
        return False
    values = np.frombuffer(data, f"<f{width}", len(data) // width)
    ordinary = (np.abs(values) > 1e-12) | (values == 0)
    whole = np.abs(values).max() < 1 << 24 and (values % 1 == 0).all()
    # As uint16, every second id would be in a narrow band, and the others anywhere.
    fractions = len(set(data[width - 3 :: width])) > 224
    return bool(ordinary.all() and (values.min() < 0 < values.max() or whole or fractions))


def _as_text(look: Look) -> tuple[str, str] | None:
    if _CONTROL.search(look.data):
        return None
    one_byte_ids = look.options.dtype is not None and look.options.dtype.itemsize == 1
    # Ids that count up from 8,224 are printable too, but their high bytes hardly vary.
    if one_byte_ids or len(look.head) < _SHORTEST_TEXT or len(set(look.head[1::2])) < 6:
        return None
    is_utf8 = "\ufffd" not in look.head.decode(errors="replace")[:-1]
    if not is_utf8 and len(look.head) < _SHORTEST_OTHER_TEXT:
        return None
    remedy = (
        "If a download failed, repeat it. Tokenize text with `shardfeed prepare text`, or pass "
        'dtype="uint8" to take each byte as a token'
    )
    return f"text ({_opening(look)})", remedy


def _opening(look: Look) -> str:
    return repr(look.head[:40].decode(errors="replace"))
