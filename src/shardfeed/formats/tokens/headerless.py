"""Bare token ids, as nanoGPT writes them, and how to tell them from other bytes.

Nothing in such a file says what it holds, so a sample of it is judged in three ways:

- A signature or a structure shows another kind of file, which is always refused.
- The values show ids of another width, which are always refused too.
- The values only suggest something else. The file is refused unless the user gives its dtype.
"""

import io
import re
import struct
import zlib
from contextlib import suppress
from itertools import islice

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import NOT_LEARNT, Bounds, RowBounds, TokenFile, are_flags
from shardfeed.formats.tokens.look import Look, TokenFormat

_UINT16 = np.dtype("<u2")


class WrongWidth(DataError):
    """A file's values show that its ids are not of the width that they are read with."""


def read(look: Look) -> TokenFile:
    if look.options.dtype is None and not look.name.endswith(".bin"):
        refuse_foreign(look)
        raise DataError(
            f"{look.file} is in no known token format. If it holds bare token ids and no header, "
            'give their dtype, such as dtype="uint16". If it holds text, run `shardfeed prepare '
            "text`."
        )
    return bare_ids(look, "headerless")


FORMAT: TokenFormat = TokenFormat("headerless", read, (".bin",))


def bare_ids(look: Look, format: str, bounds: Bounds | None = None) -> TokenFile:
    """A file that records no dtype: the user's, or else uint16, checked against the content."""
    refuse_foreign(look)
    dtype = look.options.dtype
    if dtype is None:
        dtype, wider = _UINT16, wider_dtype(look.data, _UINT16)
        if doubt := _doubt(look, np.dtype(wider) if wider else dtype):
            raise _doubted(look, doubt, wider or "uint16")
    if fault := wrong_width(look.data, dtype):
        raise WrongWidth(f"{look.file} {fault}")
    return look.found(format, dtype, bounds=bounds)


def unless_mask(stored: TokenFile, look: Look) -> TokenFile:
    """`stored`, which records its dtype, unless its first values are those of a loss mask."""
    width = stored.dtype.itemsize
    data = look.head[look.file.size - stored.num_tokens * width :]
    may_be_labels = stored.dtype.kind == "i" and b"\x9c\xff" in data
    if look.options.dtype is not None or (data.lstrip(b"\0\1") and not may_be_labels):
        return stored  # most ids end here
    values = np.frombuffer(data, stored.dtype, len(data) // width)
    flags = len(values) >= 128 and are_flags(values) and values.min() < values.max()
    hidden = values == NOT_LEARNT  # which may also pad the ends of rows
    resumed = np.flatnonzero(hidden[:-1] & ~hidden[1:]) + 1
    row = stored.bounds.length if isinstance(stored.bounds, RowBounds) else len(values) + 1
    if flags or hidden[:1].any() or (resumed % max(row, 1)).any():
        raise _doubted(look, _MASK, stored.dtype.name)
    return stored


def _doubted(look: Look, doubt: str, dtype: str) -> DataError:
    return DataError(f'{look.file} {doubt}. If it does hold only token ids, pass dtype="{dtype}".')


# Other kinds of files

_UNPACK = "Unpack it"
_RESAVE = "Load it with the library that wrote it, and store the ids with np.save"
_TOKENIZE = "Tokenize it with `shardfeed prepare text`"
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
    (rb"\xff\xfe([\t\n\r -~]\0){16}", "text in UTF-16", _TOKENIZE),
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
    if not look.file.size:
        raise DataError(f"{look.file} is empty. Copy or write it again, or remove it.")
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


# Ids of another width. The bytes that are judged must start at a multiple of 8 in their file.

_LARGEST_ID = 1 << 20  # no vocabulary in use comes near it
_FEWEST = 8  # ids, below which a pattern may be chance
_SIXTEENTHS = bytes(byte // 16 for byte in range(256))
# Each dtype that bare ids may have, its width, and a bound on its ids.
_WIDE = (("int64", 8, 1 << 32), ("uint32", 4, _LARGEST_ID), ("uint16", 2, 1 << 8))
_SMALLEST = 1024  # bytes; in a shorter file, the spread of values may be chance


def wider_dtype(data: bytes, dtype: np.dtype) -> str | None:
    """The dtype that these bytes more likely have, if there is one that is wider than `dtype`."""
    for name, width, bound in _WIDE:
        if width > dtype.itemsize and _fits_wider(data, width, bound):
            return name
    return None


def wrong_width(data: bytes, dtype: np.dtype) -> str | None:
    """What to say after a file's name, if these bytes are plainly no ids of `dtype`."""
    if likely := wider_dtype(data, dtype) or _nearly_wider(data, dtype):
        sign = "every second id is 0 or nearly so"
    elif dtype.itemsize > 1 and _are_single_bytes(data):
        likely, sign = "uint8", "the ids skip all values with a byte above 127"
    elif dtype.itemsize < 4 or not _too_large(data, dtype):
        return None
    elif not _too_large(data, dtype.newbyteorder(">")):
        return f"holds big-endian ids. Write them again as little-endian {dtype}."
    elif _halves_are_alike(data, dtype.itemsize):
        sign = f"most ids are above {_LARGEST_ID:,}"
        pairs = _too_large(data, np.dtype("<u4")) and _halves_are_alike(data, 4)
        likely = "uint16" if pairs else "uint32"
    else:
        return None
    bits = 8 * np.dtype(likely).itemsize
    return f'records no dtype and looks {bits}-bit: read as {dtype}, {sign}. Pass dtype="{likely}".'


def _fits_wider(data: bytes, width: int, bound: int) -> bool:
    """Whether the values of this width are all small, and yet too large to be a tiny vocabulary."""
    if len(data) % width or int.from_bytes(data[:width], "little") >= bound:
        return False
    if np.frombuffer(data, f"<u{width}").max(initial=0) >= bound:
        return False
    lower, upper = _halves(data, width)
    # With narrower ids of a tiny vocabulary, the upper halves would be as large as the lower.
    return bool(np.count_nonzero(lower > max(upper.max(initial=0), 3)) >= _FEWEST)


def _nearly_wider(data: bytes, dtype: np.dtype) -> str | None:
    """As `wider_dtype`, but for ids among negative padding, or in a file that is cut short."""
    for name, width, bound in _WIDE[:2]:
        first = int.from_bytes(data[:width], "little", signed=True)
        if width > dtype.itemsize and -100 <= first < bound:
            values = np.frombuffer(data, f"<i{width}", len(data) // width)
            padding = (values < 0) & (values >= -100)
            if _fits_wider(values[~padding].tobytes(), width, bound):
                return name.removeprefix("u") if padding.any() else name
    return None


def _are_single_bytes(data: bytes) -> bool:
    """In wider ids that pass 255, half of the low bytes would be above 127."""
    if len(data) < _SMALLEST or not data.isascii():
        return False
    low, high = set(data[::2]), set(data[1::2])
    varied = min(len(low), len(high)) >= (3 if low == high else _FEWEST)
    return varied and _halves_are_alike(data, 2)


def _too_large(data: bytes, dtype: np.dtype) -> bool:
    values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    wrong = np.count_nonzero((values >= _LARGEST_ID) | (values < -100))
    return bool(2 * wrong > np.count_nonzero(values))


def _halves_are_alike(data: bytes, width: int) -> bool:
    """Two narrower ids come from one distribution. The halves of one large number do not."""
    lower, upper = _halves(data, width)
    varied = 4 * len(np.unique(upper)) >= len(np.unique(lower))
    return varied and bool(8 * upper.mean() >= lower.mean())


def _halves(data: bytes, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The lower and the upper half of each value of this width."""
    halves = np.frombuffer(data, f"<u{width // 2}", len(data) // width * 2)
    return halves[::2], halves[1::2]


# Doubts

_MASK = "holds the values of a loss mask. Leave it out of the paths"
_HEADER_SIZES = {*range(4, 68, 4), 128, 256, 512, 1024, 2048, 4096}
_SMALL_VOCABULARY = 512
_FIELDS = 32  # bytes at the start, in which a header's counts are looked for
_LAYOUTS = [  # of those bytes: the width of a field, and how to read them all
    (width, struct.Struct(f"{order}{_FIELDS // width}{code}").unpack_from)
    for order in "<>"
    for code, width in (("I", 4), ("Q", 8))
]
# The upper byte of a 16-bit float: nearly 0; and at least 512 in size, or no number.
_TINY = re.compile(rb"[\1-\x0f]")
_LARGE = re.compile(rb"[\x60-\x7f\xe0-\xff]")
_TEXT = re.compile(rb".{0,16}?([\t\n\r -~]{28,})", re.S)
_MAGIC = re.compile(rb"[A-Z]{4}[\1-\x09]\0\0\0|[A-Z][A-Z0-9_]{5,14}\0\0|[A-Z][A-Z0-9_]{7}")


def _doubt(look: Look, dtype: np.dtype) -> str | None:
    """What to say after the file's name, if it does not look like bare ids of `dtype`."""
    data = look.data
    if len(data) < _SMALLEST:
        return None
    if not data.lstrip(b"\0"):
        return "has only zeros at its start, middle and end, as after a failed download. Check it"
    if not data.lstrip(b"\0\1\x3c\x3f\x80\xf0"):  # the bytes of 0 and 1, also as floats
        return _MASK
    if sign := _header_sign(look, dtype):
        return f"seems to start with a header ({sign}). {_RESAVE}"
    if dtype.itemsize == 2 and _are_half_floats(data):
        return "seems to hold 16-bit floats. Save an integer array with np.save"
    if dtype.itemsize == 2 and _are_big_endian(data):
        return "seems to be big-endian. Write the ids again as little-endian"
    return None


def _header_sign(look: Look, dtype: np.dtype) -> str | None:
    # Ids that count up can be printable too, but their high bytes hardly vary.
    text = _TEXT.match(look.head)
    if text and min(len(set(text[1][::2])), len(set(text[1][1::2]))) > 5:
        return repr(text[1][:28].decode())
    if (magic := _MAGIC.match(look.head)) and magic[0][1] != magic[0][3]:
        return repr(magic[0].rstrip(bytes(range(10))).decode())
    if count := _stated_count(look, dtype):
        return f"the number {count:,}, which matches its size"
    if dtype.itemsize >= 4:
        first = np.frombuffer(look.head[:_FIELDS], f"<i{dtype.itemsize}")  # -100 may be padding
        if np.abs(first).max() >= 16 * _LARGEST_ID and 0 < _largest_id(look, dtype) < _LARGEST_ID:
            return "values far above all later ones"
    return None


def _largest_id(look: Look, dtype: np.dtype) -> int:
    """Of those that lie past any likely header."""
    later = look.data[_SMALLEST // 2 :]
    return int(np.frombuffer(later, dtype, len(later) // dtype.itemsize).max())


def _stated_count(look: Look, dtype: np.dtype) -> int | None:
    """A number at the file's start, or a product of two, that counts the values after a header."""
    size, itemsize = look.file.size, dtype.itemsize
    for width, unpack in _LAYOUTS:
        fields = unpack(look.head)
        for place, field in enumerate(fields):
            if not 0 < field <= size:
                continue
            end, wider = (place + 1) * width, width > itemsize
            rests = (size - field, size - 2 * field, size - 4 * field, size - 8 * field)
            headers = _HEADER_SIZES.intersection(rests)
            counts = bool(headers) and end <= max(headers)
            # Ids could match by chance, so only a header that is nothing but a shape counts.
            shape = (field, fields[0] * field)[place] if place < 2 else 0
            is_shape = shape * itemsize == size - end
            if not (counts or is_shape):
                continue
            largest_id = _largest_id(look, dtype)
            as_ids = np.frombuffer(look.head, dtype, -(-end // itemsize))
            if as_ids.max() <= largest_id < _SMALL_VOCABULARY:  # its ids often spell a count
                continue
            if counts and (wider or field > 2 * largest_id):  # so it is no id
                return int(field)
            if is_shape and (wider or largest_id >= _SMALLEST):
                return int(shape)
    return None


def _are_half_floats(data: bytes) -> bool:
    """Whether these are float16 or bfloat16: of ordinary size, or whole numbers."""
    upper = data[1::2]
    if _TINY.search(upper, 0, 64) if upper.isascii() else _LARGE.search(upper):  # ids end here
        return False
    bits = np.frombuffer(data, "<u2", len(data) // 2)
    size, negative = bits & 0x7FFF, bits >> 15
    if size.max() >= 0x7C00:
        return False
    if size.max() < 0x6000 and 4 * np.count_nonzero(np.diff(negative)) > len(bits):
        return bool(np.median(size) > 0x1000)
    # Floats thin out over many exponents below their usual size, which ids in a range do not.
    least, low, middle, most = np.percentile(size, (0, 1, 50, 100))
    if low > 0x1000 and most - middle > 0x180 and middle - least > max(2 * (most - middle), 0x1000):
        return 4 * len(np.unique(size)) > len(size)
    values = bits.view("<f2")
    if negative.any() or (values != np.floor(values)).any():
        return False
    return len(np.unique(values[values < 1024])) >= 8


def _are_big_endian(data: bytes) -> bool:
    """Of 16-bit ids. In text, small ids are the most common, so high bytes are mostly small."""
    low, high = data[:-1:2], data[1::2]
    if not low.lstrip(b"\0"):  # a vocabulary of characters
        return len(set(high)) > _FEWEST
    if high.isascii() or 2 * _rough_sum(low) >= _rough_sum(high) + 15 * len(high):
        return False
    return 2 * sum(low) < sum(high) and len(set(high)) > 128


def _rough_sum(data: bytes) -> int:
    """The sum of up to 4 KiB, each rounded down to a multiple of 16. Adler-32 adds quickly."""
    return 16 * (zlib.adler32(data.translate(_SIXTEENTHS), 0) & 0xFFFF)
