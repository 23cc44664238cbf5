"""A packed batch must teach a model just what its documents would, one by one."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import shardfeed as sf
from support import tokens
from support.trainers import EOS, VOCAB, hf_trainer, llama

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


SMALL = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 16}
MODELS = {
    "llama": GROUPED,
    "gpt2": {},
    "mixtral": GROUPED,
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "falcon": {},
    "bloom": {},
    "mpt": {},
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "mamba": {},
}


def trainer_of(model, view, folder, fields=("hf",)):
    loader = sf.Loader(view, 2, fields=(*fields, "sample_ids"))
    return hf_trainer(model, folder, loader, max_steps=2, save_strategy="no")


@pytest.mark.parametrize("kind", MODELS)
def test_the_trainer_refuses_exactly_the_models_that_cross_documents(corpus, tmp_path, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind])
    model, view = transformers.AutoModelForCausalLM.from_config(config).eval(), corpus.pack(SEQ_LEN)
    batch = one_batch(view, "hf")
    with torch.no_grad():
        packed, worst = model(**batch).logits.flatten(0, 1), 0
        for begin, end in pairwise(batch["cu_seq_lens_q"].tolist()):
            alone = model(batch["input_ids"].flatten()[None, begin:end]).logits[0]
            worst = max(worst, (alone - packed[begin:end]).abs().max())
    crosses = bool(worst > 1e-5)
    assert crosses == (kind in ("bloom", "mpt", "lfm2", "mamba")) or kind in ("opt", "falcon")

    trainer = trainer_of(model, view, tmp_path)
    if crosses:
        for call in trainer.train, lambda: trainer.evaluate(trainer.train_dataset):
            with pytest.raises(sf.ConfigError, match=r"corpus\.rows"):
                call()
        assert trainer.state.global_step == 0
        trainer = trainer_of(model, corpus.rows(SEQ_LEN), tmp_path)
    assert trainer.train().global_step == 2


def test_crossing_is_noticed_in_a_batch_of_few_ids(tmp_path):
    corpus = sf.tokens(tokens.write_megatron(tmp_path / "a", [[11, 12, 13, 14]] * 12))
    torch.manual_seed(1)
    config = transformers.BloomConfig(vocab_size=32, hidden_size=8, n_layer=1, n_head=1)
    with pytest.raises(sf.ConfigError, match=r"corpus\.rows"):
        trainer_of(transformers.BloomForCausalLM(config), corpus.pack(SEQ_LEN), tmp_path).train()


def test_an_encoder_may_see_neither_other_documents_nor_padding(corpus, tmp_path):
    model = transformers.ConvBertForMaskedLM(
        transformers.ConvBertConfig(**SMALL, **GROUPED, pad_token_id=0)
    )
    for view in corpus.pack(SEQ_LEN), corpus.rows(SEQ_LEN):
        with pytest.raises(sf.ConfigError, match="attention_mask"):
            trainer_of(model, view, tmp_path).train()
    fields = "input_ids", "labels", "attention_mask"
    assert trainer_of(model, view, tmp_path, fields).train().global_step == 2


def test_context_parallelism_is_refused(corpus, tmp_path):
    trainer = trainer_of(llama(), corpus.pack(SEQ_LEN), tmp_path)
    trainer.get_cp_size, trainer._peers = lambda: 2, lambda: 1
    with pytest.raises(sf.ConfigError, match="context parallelism"):
        trainer.train()
