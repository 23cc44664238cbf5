import gzip
import io
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed import _native
from support.speech import (
    Clip,
    assert_holds,
    clips,
    manifest_rows,
    members,
    npy,
    write_folder,
    write_manifest,
    write_members,
    write_tar,
)

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def listed(tmp_path, some, shard="a.tar"):
    return write_manifest(tmp_path / "manifest.csv", manifest_rows(some, shard))


def scan(data):
    def read(offset, size):
        return data[offset : offset + size]

    return _native.scan_mel_tar_through(read, "a.tar", len(data), True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("prefix", ["", "./", "shard/en/", "ünï/" + "long" * 30 + "/"])
def test_members_are_paired_whatever_their_names_and_order(tmp_path, format, prefix):
    some = clips([5, 9, 13, 17], languages=("en", "de"))
    for clip, name in zip(some, ["a", "a.1", "a.1.mel", "v1.2_x.wav"], strict=True):
        clip.id = name
    files = [file for clip in some for file in members(clip, prefix)]
    files = [*files[2::3], (f"{prefix}._a.mel.npy", b"\0\5\x16\7"), *files[::3], *files[-2::-3]]
    files += [(f"{prefix}._a.txt", b"\xff"), ("README.txt", b"Notes"), ("a.flac", bytes(9000))]
    tar = write_members(tmp_path / "a.tar", files, format)
    assert_holds(tar, some)
    assert_holds(listed(tmp_path, some[::-1]), some[::-1])


@pytest.mark.skipif(not shutil.which("tar"), reason="no tar command")
@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_the_tar_commands_output_is_read(tmp_path, format):
    some = clips([5, 600, 13])
    some[1].id = "x" * 200
    write_folder(tmp_path / "in" / "deep", some)
    command = ["tar", f"--format={format}", "-cf", tmp_path / "a.tar", "-C", tmp_path / "in", "."]
    subprocess.run(command, check=True)
    assert_holds(listed(tmp_path, some), some)


def test_a_manifests_id_may_carry_an_audio_suffix(tmp_path):
    some = clips([5, 6, 7])
    some[1].id, some[2].id = "b.flac", "b"  # an exact name wins
    write_tar(tmp_path / "a.tar", some)
    some[0].id += ".FLAC"
    assert_holds(listed(tmp_path, some), some)


def test_the_same_id_in_two_tars_is_two_utterances(tmp_path):
    first, second = clips([5]), clips([9], seed=1)
    write_tar(tmp_path / "a.tar", first)
    write_tar(tmp_path / "b.tar", second)
    rows = manifest_rows(second, "b.tar") + manifest_rows(first, "a.tar")
    assert_holds(write_manifest(tmp_path / "m.jsonl", rows), second + first)


def test_the_same_name_in_two_folders_of_a_tar_needs_the_folder(tmp_path):
    some = clips([5, 9])
    some[0].id, some[1].id = "en/a", "de/a"
    write_tar(tmp_path / "a.tar", some, "top/")
    assert_holds(listed(tmp_path, some), some)
    with pytest.raises(sf.DataError, match=r"a\.tar holds a\.mel\.npy more than once"):
        sf.utterances(listed(tmp_path, [Clip("a", some[0].mel)]))


def test_tars_joined_end_to_end_lose_nothing(tmp_path):
    some = clips([5, 9])
    parts = [write_tar(tmp_path / "a.tar", [clip]).read_bytes() for clip in some]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    assert_holds(tmp_path / "a.tar", some)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_members_past_8_gib_have_right_offsets(tmp_path, format):
    some, hole = clips([5, 9]), tarfile.TarInfo("audio.bin")
    hole.size = 9 << 30
    rest = write_tar(tmp_path / "a.tar", some).read_bytes()
    with open(tmp_path / "a.tar", "wb") as out:
        out.write(hole.tobuf(format))
        out.seek(hole.size, io.SEEK_CUR)
        out.write(rest)
    assert_holds(tmp_path / "a.tar", some)


def test_arrays_are_read_however_numpy_saved_them(tmp_path):
    some = clips([5, 9, 13, 17, 21])
    mels = [clip.mel for clip in some]
    version_2 = io.BytesIO()
    np.lib.format.write_array(version_2, mels[4], (2, 0))
    stored = [mels[0].astype("f4"), mels[1].astype("f8"), mels[2].T.copy().T, mels[3][None]]
    contents = [*map(npy, stored), version_2.getvalue()]
    files = [(f"{clip.id}.mel.npy", data) for clip, data in zip(some, contents, strict=True)]
    write_members(tmp_path / "a.tar", files)
    assert_holds(listed(tmp_path, some), some)


BAD_ARRAYS = {
    "is not a .npy file": b"RIFF" * 9,
    "holds '<i2' values": npy(np.zeros((8, 3), "i2")),
    "holds '>f2' values": npy(np.zeros((8, 3), ">f2")),
    r"holds '\|O' values": npy(np.array([[None]])),
    r"has the shape \(24,\)": npy(np.zeros(24, "f2")),
    "is cut short": npy(np.zeros((8, 3), "f2"))[:-2],
}


@pytest.mark.parametrize("fault", BAD_ARRAYS)
def test_a_bad_array_is_named_unless_no_row_uses_it(tmp_path, fault):
    good = clips([5])
    write_members(tmp_path / "a.tar", [*members(good[0]), ("bad.mel.npy", BAD_ARRAYS[fault])])
    assert_holds(listed(tmp_path, good), good)
    with pytest.raises(sf.DataError, match=rf"a\.tar: bad\.mel\.npy {fault}"):
        sf.utterances(tmp_path / "a.tar")


def test_a_link_is_refused(tmp_path):
    link = tarfile.TarInfo("b.mel.npy")
    link.type, link.linkname = tarfile.LNKTYPE, "u000000.mel.npy"
    with tarfile.open(write_tar(tmp_path / "a.tar", clips([5])), "a") as tar:
        tar.addfile(link)
    with pytest.raises(sf.DataError, match=r"b\.mel\.npy is a link"):
        sf.utterances(tmp_path / "a.tar")


def test_a_missing_member_is_named(tmp_path):
    some = clips([5, 6, 7])
    write_members(tmp_path / "a.tar", [*members(some[0]), *members(some[1])[1:]])
    with pytest.raises(sf.DataError, match=r"a\.tar has no u000001\.mel\.npy"):
        sf.utterances(listed(tmp_path, some))
    with pytest.raises(sf.DataError, match=r"a\.tar has u000001\.txt .* no u000001\.mel\.npy"):
        sf.utterances(tmp_path / "a.tar")


def test_mixed_band_counts_are_named(tmp_path):
    write_tar(tmp_path / "a.tar", clips([5], bands=128))
    write_tar(tmp_path / "b.tar", clips([5], bands=80))
    with pytest.raises(sf.DataError, match=r"b\.tar: 'u000000' has 80 bands.*a\.tar has 128"):
        sf.utterances(tmp_path)


DAMAGE = {
    "cut short.*inside u000000.mel.npy": lambda data: data[:1000],
    "cut short.*end mark": lambda data: data.rstrip(b"\0").ljust(4608, b"\0"),
    "cut short.*at byte 0": lambda data: b"",
    "corrupt.*byte 2560": lambda data: data[:2560] + b"x" + data[2561:],
    "not a tar": lambda data: b"<html>" * 200,
    "compressed.*gunzip": gzip.compress,
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_tar_is_named_with_the_cause(tmp_path, message):
    some = clips([100])
    tar = write_tar(tmp_path / "a.tar", some)
    tar.write_bytes(DAMAGE[message](tar.read_bytes()))
    with pytest.raises(sf.DataError, match=rf"a\.tar .*{message}"):
        sf.utterances(listed(tmp_path, some))


def test_a_tar_cut_anywhere_before_its_end_mark_is_refused(tmp_path):
    data = write_tar(tmp_path / "a.tar", clips([5, 9]), "é/").read_bytes()
    for size in range(0, len(data.rstrip(b"\0")), 64):
        with pytest.raises(sf.DataError, match="cut short"):
            scan(data[:size])


@given(st.lists(st.tuples(st.integers(0, 2047), st.integers(0, 255)), max_size=4))
def test_changed_bytes_give_an_error_or_places_inside_the_tar(tmp_path, changes):
    data = bytearray(write_tar(tmp_path / "a.tar", clips([5]), "é/").read_bytes())
    for place, byte in changes:
        data[place if place % 512 < 128 else place // 512 * 512 + place % 64] = byte
    try:
        headers = scan(bytes(data))[1].reshape(-1, 4)
    except sf.DataError:
        return
    for offset, bands, frames, layout in headers:
        assert offset + bands * frames * (layout % _native.FRAME_MAJOR) <= len(data)
