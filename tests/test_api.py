"""docs/reference/api.md lists what is public. Programs depend on it, so it may only grow."""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter
from operator import attrgetter
from pathlib import Path

import pytest

import shardfeed as sf
from support.speech import clips, write_corpus
from support.tokens import write_bin

PAGE = (Path(__file__).parents[1] / "docs/reference/api.md").read_text()
LISTED = re.findall(r"`(sf|corpus|view|speech|dataset|mix|loader)\.([\w.]+)(\(.*?\))?`", PAGE)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    corpus = sf.tokens(write_bin(folder / "a.bin", range(9)), eos=3)
    view, speech = corpus.windows(4), sf.utterances(write_corpus(folder, clips([5])))
    loader, mix = sf.Loader(view, 1), sf.mix([view])
    datasets = {"view": view, "speech": speech, "dataset": sf.dataset([1]), "mix": mix}
    return {"corpus": corpus, "loader": loader, **datasets}


@pytest.mark.parametrize(("owner", "name", "arguments"), LISTED, ids=[n for _, n, _ in LISTED])
def test_each_listed_name_has_its_listed_signature(objects, owner, name, arguments):
    member = attrgetter(name)({"sf": sf, **objects}[owner])
    if arguments:
        parameters = inspect.signature(member).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        assert str(inspect.Signature(bare)) == arguments
    else:
        assert not inspect.isroutine(member)


def test_nothing_else_is_public(objects):
    public = {("sf", name) for name in sf.__all__}
    public |= {(key, name) for key, one in objects.items() for name in dir(one) if name[0] != "_"}
    assert public == {(owner, name.partition(".")[0]) for owner, name, _ in LISTED}


def test_importing_loads_nothing_heavy():
    script = "import sys, shardfeed; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = "torch tokenizers soundfile soxr obstore ray matplotlib pyarrow rich av jinja2"
    assert not set(loaded) & set(heavy.split())


def test_each_class_has_a_name_of_its_own_and_a_docstring():
    trees = [ast.parse(path.read_text()) for path in Path(sf.__file__).parent.rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    outermost = [node for tree in trees for node in tree.body if node in classes]
    names = Counter(node.name.lstrip("_") for node in outermost)
    assert [name for name, count in names.items() if count > 1] == []
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
