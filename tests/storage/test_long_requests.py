"""Listings and uploads, which are many requests each."""

import os

from shardfeed.storage.paths import resolve


def fail_once(proxy, is_meant):
    failed = []

    def fault(seen):
        if is_meant(seen) and not failed:
            failed.append(seen)
            return 503

    proxy.fault = fault
    return failed


def test_a_listing_goes_on_from_the_page_that_failed(s3, proxy, options):
    store, folder = resolve(s3.put({f"{n}.bin": b"x" for n in range(1001)}), options)
    failed = fail_once(proxy, lambda seen: "continuation-token" in seen.path)
    assert len(store.listdir(folder)) == 1001
    assert failed
    assert sum("continuation-token" not in seen.path for seen in proxy.log) == 1


def test_an_upload_goes_on_from_the_part_that_failed(s3, proxy, options, tmp_path):
    store, folder = resolve(s3.put({"a": b"x"}), options)
    (tmp_path / "large").write_bytes(content := os.urandom(9 << 20))
    failed = fail_once(proxy, lambda seen: "partNumber=2" in seen.path)
    store.write(f"{folder}/large", tmp_path / "large")
    assert failed
    assert sum("partNumber=1" in seen.path for seen in proxy.log) == 1
    assert store.stat(f"{folder}/large").read() == content


def test_an_upload_may_take_longer_than_a_read_may_be_silent(s3, proxy, options, tmp_path):
    options |= {"client_options": {"read_timeout": "100ms"}, "retry_config": {"max_retries": 0}}
    store, folder = resolve(s3.put({"a": b"x"}), options)
    (tmp_path / "b").write_bytes(b"slow")
    proxy.delay = 0.3
    store.write(f"{folder}/b", tmp_path / "b")
    assert [seen.method for seen in proxy.log] == ["PUT"]
