"""hf:// URLs, against a stand-in for the Hub that Hugging Face's own client can read too."""

import json
import re
import time
from urllib.parse import unquote

import numpy as np
import pytest

import shardfeed as sf
from support.storage import files_at
from support.web import Handler, Server

IDS = np.arange(3000, dtype="<u2")
REVISIONS = {
    "main": {f"data/{n}.bin": part.tobytes() for n, part in enumerate(np.split(IDS, 3))},
    "refs/pr/1": {"c++ code/a.bin": b"proposed"},
}
TOKEN = "hf_dummy"


class HubHandler(Handler):
    """Lists two entries a page, and redirects downloads to another server."""

    def do_GET(self):
        path, _, cursor = self.path.partition("?cursor=")
        found = re.fullmatch(
            r"(?:/api)?/datasets/me/web/(tree|resolve)/([^/]+)/?(.*)", path.split("?")[0]
        )
        hub = self.server
        hub.asked.append(path)
        if time.monotonic() < hub.limited_until:
            return self.answer(429, RateLimit='"resolvers";r=0;t=1')
        if not found or self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401)
        files, inside = REVISIONS.get(unquote(found[2]), {}), unquote(found[3])
        if found[1] == "resolve":
            hub.downloads.files[f"/{len(hub.asked)}/{inside}"] = files.get(inside)
            location = f"{hub.downloads.url}/{len(hub.asked)}/{found[3]}?Signature=a%2Bb"
            return self.answer(302, Location=location) if inside in files else self.answer(404)
        start = f"{inside}/" if inside else ""
        paths = sorted(
            {start + p[len(start) :].split("/")[0] for p in files if p.startswith(start)}
        )
        entries = [
            {
                "path": p,
                "oid": "0",
                "type": "file" if p in files else "directory",
                "size": len(files.get(p, "")),
            }
            for p in paths
        ]
        at = int(cursor or 0)
        link = {"Link": f'<{self.server.url}{path}?cursor={at + 2}>; rel="next"'}
        body = json.dumps(entries[at : at + 2]).encode()
        return self.answer(200 if entries else 404, body, **(link if entries[at + 2 :] else {}))

    def answer(self, status, body=b"", **headers):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def hub(web, monkeypatch, tmp_path):
    with Server(HubHandler) as server:
        server.url, server.downloads = f"http://127.0.0.1:{server.port}", web
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        server.asked, server.token, server.limited_until = [], TOKEN, 0
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.mark.parametrize("path", ["/data", "/**/*.bin", "@main/data/{0..2}.bin"])
def test_a_dataset_is_listed_and_read_and_the_token_goes_only_to_the_hub(web, path):
    data = sf.tokens(f"hf://datasets/me/web{path}", dtype="uint16").blocks(100)
    batches = [batch["input_ids"] for batch in sf.Loader(data, 10, shuffle=False)]
    np.testing.assert_array_equal(np.concatenate(batches).ravel(), IDS)
    assert {headers["Authorization"] for _, headers in web.log} == {None}


def test_the_stand_in_lists_as_hugging_face_s_client_expects(hub):
    api = pytest.importorskip("huggingface_hub").HfApi(hub.url, token=TOKEN)
    listed = api.list_repo_tree("me/web", "data", repo_type="dataset")
    ours = files_at("hf://datasets/me/web/data")
    assert [(f"hf://datasets/me/web/{one.path}", one.size) for one in listed] == [
        (file.path, file.size) for file in ours
    ]


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1"])
def test_a_revision_may_hold_slashes(revision):
    [file] = files_at(f"hf://datasets/me/web@{revision}/*/*.bin")
    assert (file.name, file.read()) == ("a.bin", b"proposed")


def test_each_way_to_give_a_token_that_the_error_advises(monkeypatch, tmp_path):
    url = "hf://datasets/me/web/data/0.bin"
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(sf.DataError, match=r"401.*set HF_TOKEN or run hf auth login"):
        files_at(url)
    assert files_at(url, {"token": TOKEN})
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    assert files_at(url, {"token": "a bucket's", "region": "us-east-1"})


def test_the_hub_is_asked_once_for_a_file_and_again_when_the_signature_expires(hub, web):
    [file] = files_at("hf://datasets/me/web/data/0.bin")
    assert [file.read(n, 2) for n in (0, 2, 4)] == [b"\0\0", b"\1\0", b"\2\0"]
    assert len(hub.asked) == 1
    assert {target.partition("?")[2] for target, _ in web.log} == {"Signature=a%2Bb"}
    web.files.clear()
    web.missing = 403
    assert (file.read(6, 2), len(hub.asked)) == (b"\3\0", 2)


def test_a_renewed_token_is_used(hub, web, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text(TOKEN)
    [file] = files_at("hf://datasets/me/web/data/0.bin")
    web.files.clear()
    (tmp_path / "token").write_text(token := "hf_renewed")
    hub.token = token
    assert file.read(2, 2) == b"\1\0"


def test_a_rate_limit_is_waited_out_without_further_requests(hub):
    hub.limited_until = time.monotonic() + 1
    assert files_at("hf://datasets/me/web/data/0.bin")
    assert len(hub.asked) <= 2


def test_what_the_hub_cannot_do_is_explained(tmp_path):
    with pytest.raises(sf.ConfigError, match="Write hf://datasets/owner/name/path"):
        files_at("hf://me/web")
    with pytest.raises(sf.DataError, match="does not exist"):
        files_at("hf://datasets/me/web/absent")
    [file] = files_at("hf://datasets/me/web/data/0.bin")
    with pytest.raises(sf.DataError, match="read-only"):
        file.store.write(file.path, tmp_path)
