"""A packed batch must teach a model just what its documents would, one by one."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import shardfeed as sf
from support import tokens
from support.trainers import EOS, llama

SEQ_LEN = 24
DOCUMENTS = tokens.random_documents(20, 16, eos=EOS, seed=1)


@pytest.fixture
def corpus(tmp_path):
    return sf.tokens(tokens.write_bin(tmp_path / "a.bin", tokens.joined(DOCUMENTS)), eos=EOS)


def one_batch(view, fields):
    return sf.Loader(view, len(view), fields=fields, shuffle=False, device="cpu").batch(0)


def loss_of(model, pairs):
    """The mean over all targets, with each (inputs, targets) run alone."""
    logits = [model(torch.tensor(inputs)[None]).logits[0, : len(ids)] for inputs, ids in pairs]
    return cross_entropy(torch.cat(logits), torch.tensor(np.concatenate([i for _, i in pairs])))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("view", ["pack", "rows"])
def test_whole_documents_give_their_own_loss_and_gradients(corpus, attention, view):
    model = llama(attention)
    alone = loss_of(model, [(document, document[1:]) for document in DOCUMENTS])
    packed = model(**one_batch(getattr(corpus, view)(SEQ_LEN), "hf")).loss
    torch.testing.assert_close(packed, alone)
    gradients = [torch.autograd.grad(loss, [*model.parameters()]) for loss in (packed, alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:windows.* drops")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_windows_give_the_loss_of_their_pieces(corpus, attention):
    model, view, stream = llama(attention), corpus.windows(SEQ_LEN), tokens.joined(DOCUMENTS, int)
    pairs = []
    for row in stream[: len(view) * SEQ_LEN].reshape(-1, SEQ_LEN):
        cuts = np.flatnonzero(row[:-1] == EOS) + 1
        pairs += zip(np.split(row, cuts), np.split(row[1:], cuts), strict=True)
    batch = one_batch(view, "hf")
    torch.testing.assert_close(model(**batch).loss, loss_of(model, pairs))

    # The comparison can fail: either of these lets attention cross documents.
    for leak in ({"use_cache": True}, {"attention_mask": torch.ones_like(batch["labels"])}):
        assert abs(model(**batch | leak).loss - loss_of(model, pairs)) > 0.01


def test_shifted_targets_cannot_reach_a_model_that_shifts(corpus):
    model, view = llama(), corpus.pack(SEQ_LEN)
    packed, hf = one_batch(view, "packed"), one_batch(view, "hf")
    assert "targets" not in hf
    for preset in ("lm", "packed"):
        assert model(**one_batch(view, preset)).loss is None
    logits = model(packed["input_ids"], position_ids=packed["position_ids"], use_cache=False).logits
    direct = cross_entropy(logits.flatten(0, 1), packed["targets"].flatten())
    torch.testing.assert_close(model(**hf).loss, direct)
