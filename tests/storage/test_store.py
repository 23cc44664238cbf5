import base64
import multiprocessing
import pickle
import re
import shutil
import socket
import subprocess
import sys
import traceback
from urllib.parse import unquote

import pytest

import shardfeed as sf
from shardfeed.storage.remote.urls import parse
from support.s3 import BUCKET, KEY_ID, SECRET, s3_server
from support.storage import QUICK_RETRIES, files_at, noise
from support.web import Web

DATA = noise(3 << 20)


@pytest.fixture(scope="module")
def url(s3):
    return s3.put({"a.bin": DATA})


@pytest.fixture(scope="module")
def many(s3):
    return s3.put({f"{number}.bin": b"x" for number in range(1100)})


def everything_shown(error):
    chain = [error, error.__cause__, error.__context__]
    return "".join(traceback.format_exception(error)) + repr(chain)


@pytest.mark.parametrize(
    "fault", [500, 503, 429, "drop", "cut", "stall", "ExpiredToken", "RequestTimeout"]
)
def test_a_temporary_fault_is_retried(url, proxy, options, fault):
    stalls = {"client_options": {"read_timeout": "1s"}} if fault == "stall" else {}
    [file] = files_at(url, options | stalls)
    proxy.fail_reads(fault, times=2)
    assert file.read(5) == DATA[5:]
    starts = [seen.start for seen in proxy.reads]
    assert len(starts) >= 3
    if fault in ("cut", "stall"):
        assert starts[0] + 2**20 < starts[1] < starts[2]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(500, "500"), (503, "503"), ("drop", "error"), ("cut", "error"), ("stall", "timed out")],
)
def test_a_lasting_fault_is_an_error_after_so_many_tries(url, proxy, options, fault, cause):
    [file] = files_at(url, options | {"client_options": {"read_timeout": "700ms"}})
    proxy.fail_reads(fault)
    with pytest.raises(sf.DataError, match=rf"{url}/a\.bin from byte .*{cause}.*4 times"):
        file.read()
    assert len(proxy.reads) == 4


def test_a_refusal_is_not_retried(url, proxy, options):
    [file] = files_at(url, options)
    proxy.fail_reads(403)
    with pytest.raises(sf.DataError, match=r"403 Forbidden\. Check that the credentials"):
        file.read()
    assert len(proxy.reads) == 1


def test_opening_is_retried_too(url, proxy, options):
    proxy.fault = lambda seen: 503 if len(proxy.log) % 3 else None
    assert [file.size for file in files_at(url, options)] == [len(DATA)]
    proxy.fault = lambda seen: 503 if seen.method == "GET" else None
    with pytest.raises(sf.DataError, match=f"Cannot list {url}: .*503"):
        files_at(url, options)


def test_a_replaced_object_is_an_error(s3, options):
    url = s3.put({"a.bin": b"old"})
    [file] = files_at(url, options)
    s3.put({"a.bin": b"new"}, url)
    with pytest.raises(sf.DataError, match=r"a\.bin was replaced after it was opened"):
        file.read()
    assert files_at(url, options)[0].read() == b"new"


def test_an_object_replaced_between_two_tries_is_not_mixed(s3, proxy, options):
    url = s3.put({"a.bin": DATA})
    [file] = files_at(url, options)
    proxy.fault = lambda seen: s3.put({"a.bin": DATA[::-1]}, url) if seen.start else "cut"
    with pytest.raises(sf.DataError, match="was replaced"):
        file.read()


def test_a_deleted_object_is_an_error(s3):
    [file] = files_at(s3.put({"a.bin": b"old"}), s3.options())
    file.store.remove(file.path)
    with pytest.raises(sf.DataError, match=r"a\.bin was (deleted|replaced)"):
        file.read()


@pytest.mark.parametrize(("pattern", "most"), [("", 3), ("*.bin", 6), ("{0..1099}.bin", 25)])
def test_over_a_thousand_objects_are_all_found_with_few_requests(
    many, proxy, options, pattern, most
):
    files = files_at(f"{many}/{pattern}", options)
    assert [file.name for file in files] == [f"{number}.bin" for number in range(1100)]
    assert not any(file.sibling(file.name + ".index") for file in files)
    assert len(proxy.log) <= most


def test_a_list_of_objects_shares_one_listing(many, proxy, options):
    assert len(files_at([f"{many}/{number}.bin" for number in range(1100)], options)) == 1100
    assert len(proxy.log) < 25


def test_named_objects_open_without_the_right_to_list(many, proxy, options):
    proxy.fault = lambda seen: 403 if "list-type" in seen.path else None
    assert len(files_at([f"{many}/{number}.bin" for number in range(40)], options)) == 40


def test_settings_come_from_the_environment(s3, url, monkeypatch):
    for name, value in s3.options().items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert files_at(url)[0].read(0, 9) == DATA[:9]


def test_keys_in_a_url_are_used_and_never_shown(s3, url):
    secret_url = url.replace("s3://", f"s3://{KEY_ID}:{SECRET}@")
    [file] = files_at(secret_url, s3.options(access_key_id="other", secret_access_key="wrong"))
    assert (file.path, file.read(0, 9)) == (f"{url}/a.bin", DATA[:9])
    with pytest.raises(sf.DataError) as caught:
        files_at(f"{secret_url}/missing", s3.options())
    assert "dummy" not in repr([file, file.store, caught.value.args])


def test_wrong_keys_are_named_as_the_cause_and_not_shown(s3, url):
    if not s3.checks_keys:
        pytest.skip("moto accepts any key")
    options = s3.options(secret_access_key="dummy-but-wrong")
    with pytest.raises(sf.DataError, match=r"403.*credentials") as caught:
        files_at(url, options)
    assert "dummy" not in everything_shown(caught.value)


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(sf.DataError, match=r"s3://absent/web.*NoSuchBucket"):
        files_at("s3://absent/web", s3.options())


@pytest.mark.parametrize("fault", [403, 500, "drop", "cut"])
def test_a_signed_url_works_and_its_signature_is_never_shown(s3, url, proxy, fault):
    key = url.removeprefix(f"s3://{BUCKET}/") + "/a.bin"
    client = s3.client(proxy.port)
    signed = client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key})
    [file] = files_at(signed, {"retry_config": QUICK_RETRIES})
    assert (file.path, file.read(7, 9)) == (signed.partition("?")[0], DATA[7:16])
    assert file.sibling("a.idx") is None
    proxy.fail_reads(fault)
    with pytest.raises(sf.DataError) as caught:
        file.read()
    assert not re.search("Amz|dummy", everything_shown(caught.value) + repr(file))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secret_acess_key": "hunter22"}, "'secret_acess_key' is not valid"),
        ({"region": 2.5}, "Cannot set up s3://corpora"),
        ({"client_options": "hunter22"}, "client_options must be a dict"),
        ({"retry_config": {"retries": 1}}, "Did you mean 'max_retries'"),
        ({"retry_config": {"backoff": {"base": -1}}}, "base must be a number"),
    ],
)
def test_bad_options_are_refused(s3, url, options, message):
    with pytest.raises(sf.ConfigError, match=message) as caught:
        files_at(url, s3.options(**options))
    assert "hunter22" not in everything_shown(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:hunter22@127.0.0.1/a.bin",
        "http://me:hunter22/x@127.0.0.1/a.bin",
        "s3://bucket/a.bin?X-Amz-Signature=hunter22",
        "gs://me:hunter22@bucket/a.bin",
        "s3://",
    ],
)
def test_bad_urls_are_refused_unshown(url):
    with pytest.raises(sf.ConfigError) as caught:
        parse(url)
    assert "hunter22" not in str(caught.value)


def test_a_missing_extra_gives_the_install_line(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(sf.ConfigError, match=r"pip install 'shardfeed\[cloud\]'"):
        files_at("s3://unused/a.bin", s3.options())


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_files_are_readable_in_child_processes(s3, url, method):
    [file] = files_at(url, s3.options())
    assert file.read(0, 4) == DATA[:4]
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(file.read, (9, 1 << 20)).get(60) == DATA[9 : 9 + (1 << 20)]
    assert pickle.loads(pickle.dumps(file)).read(4, 4) == DATA[4:8]


@pytest.mark.parametrize("etag", ['"{}"', 'W/"{}"', None])
def test_a_web_server_with_any_kind_of_etag(web, etag):
    web.etag, web.files = etag, {"/d/a b0.bin": b"old", "/d/a b1.bin": b""}
    first, empty = files_at(f"{web.url}/d/a%20b{{0..1}}.bin")
    assert (first.name, first.read(), empty.read()) == ("a b0.bin", b"old", b"")
    web.files["/d/a b0.bin"], web.modified = b"new", web.modified + 1
    with pytest.raises(sf.DataError, match="was replaced"):
        first.read()


@pytest.mark.skipif(not shutil.which("openssl"), reason="it takes openssl to make a certificate")
def test_https_needs_a_trusted_certificate(tmp_path):
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    web = Web()
    web.files = {"/a.bin": b"abc"}
    web.use_tls(tmp_path / "certificate", tmp_path / "key")
    trusting = {"client_options": {"root_certificate": (tmp_path / "certificate").read_text()}}
    with web:
        assert files_at(f"{web.url}/a.bin", trusting)[0].read() == b"abc"
        with pytest.raises(sf.DataError, match=r"certificate is not trusted.*root_certificate"):
            files_at(f"{web.url}/a.bin")


def test_an_endpoint_where_nothing_listens_is_given_up_soon(s3):
    with socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        options = s3.options(idle.getsockname()[1], retry_config={"backoff": {"init_backoff": 0}})
        with pytest.raises(sf.DataError, match=r"refused.*5 times\. Check the endpoint"):
            files_at("s3://corpora/web", options)


def test_a_redirect_is_followed(web):
    web.files = {"/a.bin": "/blobs/7?sig=s", "/blobs/7": b"abc"}
    assert files_at(f"{web.url}/a.bin")[0].read(1) == b"bc"


def test_a_web_login_is_sent_and_not_shown(web):
    web.files = {"/a.bin": b"abc"}
    [file] = files_at(f"http://me:hunter%4022@127.0.0.1:{web.port}/a.bin?token=t0p#part")
    assert (file.path, file.read()) == (f"{web.url}/a.bin", b"abc")
    target, headers = web.log[-1]
    assert target == "/a.bin?token=t0p"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:hunter@22").decode()


def test_files_that_differ_only_in_their_query_are_not_confused(web):
    web.etag, web.files = None, {"/get": b"abc"}
    first, second = files_at([f"{web.url}/get?id=1", f"{web.url}/get?id=2"])
    assert first != second
    assert first.read() == b"abc"


def test_a_web_server_s_limits_are_explained(web):
    web.files = {"/a.bin": b"abc"}
    with pytest.raises(sf.DataError, match="A web server lists no folders"):
        files_at(f"{web.url}/*.bin")
    web.missing = 403
    with pytest.raises(sf.DataError, match="403 Forbidden"):
        files_at(f"{web.url}/b.bin")
    web.ranges = False
    with pytest.raises(sf.DataError, match="does not serve byte ranges"):
        files_at(f"{web.url}/a.bin")


def test_gs_and_az_urls_reach_their_endpoints(web):
    web.files = {"/box/d/a.bin": b"abc"}
    [file] = files_at("gs://box/d/a.bin", {"base_url": web.url, "skip_signature": True})
    assert (file.path, file.read(1)) == ("gs://box/d/a.bin", b"bc")
    azure = {"endpoint": web.url, "account_name": "me"}
    [file] = files_at("az://box/d/a.bin?sv=1&sig=hunter22", azure)
    assert (file.path, file.read(1)) == ("az://box/d/a.bin", b"bc")
    assert web.log[-1][0].endswith("sig=hunter22")


def test_an_outage_is_retried_until_the_timeout_however_many_tries_it_takes(url, proxy, s3):
    quick = {"backoff": {"init_backoff": 0.001, "max_backoff": 0.002}}
    [file] = files_at(url, s3.options(proxy.port, retry_config=quick))
    proxy.fail_reads(503, times=30)
    assert file.read(0, 9) == DATA[:9]
    [file] = files_at(url, s3.options(proxy.port, retry_config=quick | {"retry_timeout": 0.1}))
    proxy.fail_reads(503)
    with pytest.raises(sf.DataError, match="allow a longer retry_timeout"):
        file.read(0, 9)


@pytest.mark.parametrize("name", ["redirect", "status code: 404", "NotPartial", "builder error"])
def test_a_name_is_not_taken_for_the_cause_of_a_failure(s3, proxy, options, name):
    [file] = files_at(s3.put({f"{name}/a.bin": b"abc"}) + f"/{name}/a.bin", options)
    proxy.fault = lambda seen, faults=[403, "drop", "drop"]: faults.pop()
    with pytest.raises(sf.DataError, match="403 Forbidden, 3 times"):
        file.read()


@pytest.mark.parametrize(
    "path", ["/c%2B%2B/a.bin", "/refs%2Fpr%2F1/a%20b/%C3%A9.bin", "/c++/a%3Db%2520.bin"]
)
def test_a_web_server_is_sent_the_escapes_that_were_written(web, path):
    web.files = {unquote(path): b"abc"}
    [file] = files_at(f"{web.url}{path}?sig=1")
    assert (file.read(), file.sibling(file.name)) == (b"abc", file)
    assert {target for target, _ in web.log} == {f"{path}?sig=1"}


@pytest.fixture(scope="module")
def literal_s3():
    """SeaweedFS drops the second slash of a key, as Amazon does not. Moto keeps it."""
    with s3_server(moto=True) as server:
        yield server


def test_keys_with_a_doubled_slash_are_listed_and_read(literal_s3):
    url, options = (
        literal_s3.put({"a.bin": b"a", "/b.bin": b"b", "/d/c.bin": b"c"}),
        literal_s3.options(),
    )
    wanted = {"": b"ab", "/": b"ab", "//b.bin": b"b", "//d/c.bin": b"c", "/**/*.bin": b"abc"}
    for path, content in wanted.items():
        files = pickle.loads(pickle.dumps(files_at(url + path, options)))
        assert b"".join(file.read() for file in files) == content
    literal_s3.put({"/b.bin": b"B"}, url)
    with pytest.raises(sf.DataError, match="was replaced"):
        files[1].read()
    literal_s3.put({"/a.bin": b"A"}, url)
    with pytest.raises(sf.DataError, match=r"holds both .*Remove or rename one"):
        files_at(url, options)
