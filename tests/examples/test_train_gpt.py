import json
import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.launch import kill, started, torchrun
from support.tokens import joined, random_documents, write_bin

torch = pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[2] / "examples" / "train_gpt.py"
STEPS = 150


def logged(folder):
    """Each step's samples over all ranks, and its record on rank 0."""
    samples, records = defaultdict(list), {}
    for path in sorted(folder.glob("rank*.jsonl"), reverse=True):
        for line in path.read_text().splitlines():
            record = json.loads(line)
            samples[record["step"]] += zip(
                record.pop("sources"), record.pop("samples"), strict=True
            )
            records[record["step"]] = record
        path.unlink()
    return {step: (sorted(samples[step]), record) for step, record in records.items()}


def test_a_killed_job_resumes_on_one_process_as_if_unbroken(tmp_path):
    documents = [[*line, 0] for line in SCRIPT.read_bytes().splitlines() * 4]
    data = write_bin(tmp_path / "text.bin", joined(documents))
    args = [data, "--eos=0", "--vocab-size=256", "--seq-len=32", "--width=32", "--layers=1"]
    args += ["--global-batch=8", "--micro-batch=2", f"--steps={STEPS}", "--save-every=10"]
    torchrun(SCRIPT, *args, "--out", tmp_path / "unbroken")
    unbroken = logged(tmp_path / "unbroken")

    with started(SCRIPT, *args, "--out", tmp_path / "broken") as job:
        assert any(line.startswith("step 13 ") for line in job.stdout)
        kill(job)
    before = logged(tmp_path / "broken")
    torchrun(SCRIPT, *args, "--out", tmp_path / "broken", processes=1, forked=False)
    after = logged(tmp_path / "broken")

    assert min(after) > 10
    assert (before | after).keys() == unbroken.keys()
    for step, (samples, record) in (before | after).items():
        assert samples == unbroken[step][0]
        assert record == pytest.approx(unbroken[step][1], rel=1e-5)
    assert unbroken[STEPS][1]["val_loss"] < unbroken[10][1]["val_loss"] - 1


def test_the_docs_recipe_is_killed_and_goes_on_wider_longer_and_extended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (SCRIPT.parents[1] / "docs/guides/recipes.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})  # writes the shards
    recipe = re.search(r"```yaml\n(# recipe.yaml.*?)```", page, re.DOTALL)[1]
    Path("recipe.yaml").write_text(recipe)
    args = ["recipe.yaml", "--vocab-size=256", "--width=16", "--layers=1", "--save-every=20"]
    with started(SCRIPT, *args, "--out=run", cwd=tmp_path) as job:
        assert any(line.startswith("step 45 ") for line in job.stdout)
        kill(job)
    before = logged(tmp_path / "run")

    recipe = recipe.replace("fold_to: 32", "fold_to: 128")
    recipe = recipe.replace("js: js.bin", "js: {tokens: js.bin, extended: [js-new.bin]}")
    Path("recipe.yaml").write_text(recipe)
    torchrun(SCRIPT, *args, "--out=run", processes=1, cwd=tmp_path)
    after = logged(tmp_path / "run")

    times = Counter()
    for step, (rows, _) in (before | after).items():
        times.update(rows if step in after else rows[::4])  # a folded sample has four rows
    loader = sf.load("recipe.yaml")
    loader.load_state_dict(torch.load("run/checkpoint.pt")["loader"])
    assert min(after) > 40
    assert sum(times.values()) == loader.position >= 200_000 / 128
    assert loader.batches_done == max(after)
    sizes = {"crawl": 800, "edu": 400, "py": 240, "js": 80 + 160, "books": 160, "math": 40}
    for source, size in enumerate(sizes.values()):
        counts = [times[source, sample] for sample in range(size)]
        assert max(counts) - min(counts) <= 1
        assert max(counts) <= 2 + (loader.position > 1563)
    assert any(source == 3 and sample >= 80 for source, sample in times)


def test_a_packed_row_has_the_loss_of_its_documents_run_alone(tmp_path):
    example = runpy.run_path(SCRIPT)
    documents = random_documents(12, 20, eos=99)
    view = sf.tokens(write_bin(tmp_path / "a.bin", joined(documents)), eos=99).pack(32)
    [batch] = sf.Loader(view, len(view), fields=example["FIELDS"], device="cpu")
    gpt, alone = example["GPT"](100, 32, 16, 2), 0
    for ids in (torch.from_numpy(np.array([one])) for one in documents if len(one) > 1):
        places = torch.arange(ids.shape[1] - 1)[None]
        inputs = {"input_ids": ids[:, :-1], "position_ids": places, "document_ids": 0 * places}
        alone += gpt({**inputs, "targets": ids[:, 1:]}).item()
    assert gpt(batch).item() == pytest.approx(alone, rel=1e-5)
