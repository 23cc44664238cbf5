"""Our trainers on loaders, held against TRL's own on the same rows in a single batch."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import trl
from torch.nn.attention.flex_attention import flex_attention
from transformers.integrations import flex_attention as flex_integration

import shardfeed as sf
from shardfeed.integrations import trl as ours
from shardfeed.integrations.transformers import LoaderTrainer
from support.fine_tuning import (
    LAYOUTS,
    PAIRS,
    assert_same_outcome,
    corpus,
    loader,
    model_for,
    outcome,
    rows_for_trl,
    tokenizer,
    trainer,
    write_data,
)
from support.trainers import VOCAB, weights

CASES = [
    (kind, layout, lora)
    for kind in ("SFT", "DPO", "Reward")
    for layout in LAYOUTS
    for lora in (False, True)
    if (kind, layout) != ("SFT", "shared") and not (lora and layout in ("rows", "left"))
]
SMALL = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 16, "initializer_range": 0.5}


@pytest.fixture(scope="module")
def data(data):
    write_data(data)
    return data


@pytest.fixture(scope="module")
def trls_own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    return functools.cache(
        lambda kind, lora: outcome(trainer(kind, folder, rows_for_trl(kind), lora=lora))
    )


@pytest.mark.parametrize(("kind", "layout", "lora"), CASES)
def test_losses_metrics_and_gradients_are_trls(data, tmp_path, trls_own, kind, layout, lora):
    batches = loader(data, kind, layout)
    assert len(batches) > 1
    assert_same_outcome(outcome(trainer(kind, tmp_path, batches, lora=lora)), trls_own(kind, lora))


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": ["ipo", "sigmoid_norm"], "learning_rate": 0.01},
        {"ld_alpha": 0.5, "gradient_checkpointing": True},
        {"use_weighting": True, "learning_rate": 1e5},
    ],
    ids=["lengths", "ld_alpha", "weighting"],
)
def test_dpos_other_losses_see_each_answers_tokens(data, tmp_path, options):
    sides = loader(data, "DPO", "shared"), rows_for_trl("DPO")
    assert_same_outcome(*(outcome(trainer("DPO", tmp_path, one, **options)) for one in sides))


@pytest.mark.parametrize("fields", ["lm", ("input_ids", "labels", "attention_mask")])
def test_packed_pairs_may_have_other_fields(data, tmp_path, trls_own, fields):
    fields = (*np.atleast_1d(fields).tolist(), "position_ids", "pair_ids", "branch_ids")
    batches = loader(data, "DPO", "shared", fields=fields)
    assert_same_outcome(outcome(trainer("DPO", tmp_path, batches)), trls_own("DPO", False))


@pytest.mark.parametrize("layout", ["rows", "packed", "shared"])
@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_excluded_pairs_count_for_nothing(data, tmp_path, kind, layout):
    kept = [1, 6, 7]
    rest = corpus(data, kind).exclude([n for n in range(len(PAIRS)) if n not in kept])
    sides = loader(rest, kind, layout), rows_for_trl(kind, [PAIRS[n] for n in kept])
    assert_same_outcome(*(outcome(trainer(kind, tmp_path, one)) for one in sides))


def test_the_routers_of_experts_are_balanced_over_no_padding(data, tmp_path):
    def run(data):
        torch.manual_seed(0)
        config = transformers.MixtralConfig(**SMALL, **GROUPED, router_aux_loss_coef=1.0)
        return outcome(
            trainer("DPO", tmp_path, data, model=transformers.MixtralForCausalLM(config))
        )

    expected = run(rows_for_trl("DPO"))
    assert_same_outcome(run(loader(data, "DPO", "packed", batch_size=99)), expected)
    shared = run(loader(data, "DPO", "shared", batch_size=99))  # whose routers see a prompt once
    assert shared["figures"]["logps/chosen"] == pytest.approx(expected["figures"]["logps/chosen"])


def alone(model, pair, answer):
    ids = torch.tensor(pair["prompt_ids"] + pair[answer])
    with torch.no_grad():
        each = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
    return each[-len(pair[answer]) :].sum().item()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("kind", "attention", "options"),
    [
        ("llama", "sdpa", {}),
        ("llama", "eager", {}),
        ("llama", "flex_attention", {}),
        ("mistral", "sdpa", {"sliding_window": 4}),
        (
            "qwen2",
            "sdpa",
            {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
        ),
        ("gpt2", "sdpa", {}),
    ],
)
def test_an_answer_beside_a_shared_prompt_is_as_likely_as_alone(
    data, tmp_path, monkeypatch, kind, attention, options
):
    def uncompiled(*arguments, training, **others):  # compiling takes a minute
        return flex_attention(*arguments, **others)

    def build(attention):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SMALL, **GROUPED, **options)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    monkeypatch.setattr(flex_integration, "compile_friendly_flex_attention", uncompiled)
    batches = loader(data, "DPO", "shared", fields=("dpo", "document_numbers"), batch_size=99)
    dpo = trainer("DPO", tmp_path, batches, model=build(attention))
    seen, gather = [], dpo._gather
    dpo._gather = lambda tensor, count: seen.append(tensor) or gather(tensor, count)
    dpo.evaluate()  # of which the last two gathered are each pair's log-probabilities

    plain, numbers = build("eager").eval(), batches.batch(0)["document_numbers"]
    numbers = numbers[numbers >= 0][: len(PAIRS)]
    assert sorted(numbers) == [*range(len(PAIRS))]
    for got, answer in zip(seen[-2:], ("chosen_ids", "rejected_ids"), strict=True):
        expected = [alone(plain, PAIRS[number], answer) for number in numbers]
        assert got.tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", ["budget", "packed", "shared"])
def test_stored_references_replace_the_reference_model(data, tmp_path, trls_own, layout):
    reference = trainer("DPO", tmp_path, loader(data, "DPO", layout)).ref_model
    names = {"ref_chosen_logps": "chosen_ids", "ref_rejected_logps": "rejected_ids"}
    rows = [pair | {k: alone(reference, pair, v) for k, v in names.items()} for pair in PAIRS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pairs.parquet")

    def make(fields):
        batches = loader(tmp_path, "DPO", layout, fields=fields)
        return trainer("DPO", tmp_path / "run", batches, precompute_ref_log_probs=True)

    stored = make(("dpo", *names))
    assert stored.ref_model is None
    assert_same_outcome(outcome(stored), trls_own("DPO", False))
    assert stored.evaluate(stored.eval_dataset)["eval_loss"] > 0
    with pytest.raises(sf.ConfigError, match="ref_chosen_logps"):
        make("dpo").train()


@pytest.mark.parametrize(
    ("kind", "layout", "lora"),
    [
        ("SFT", "budget", True),
        ("DPO", "shared", False),
        ("DPO", "budget", True),
        ("Reward", "packed", False),
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(data, tmp_path, kind, layout, lora):
    class Killer(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 3:
                raise KeyboardInterrupt

    def make(name):
        options = {"max_steps": 6, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
        options |= {"learning_rate": 0.01, "save_strategy": "steps", "save_steps": 3}
        batches = loader(data, kind, layout, **({"batch_size": 1} if layout != "budget" else {}))
        return trainer(kind, tmp_path / name, batches, lora=lora, **options)

    unbroken, killed, resumed = make("unbroken"), make("run"), make("run")
    unbroken.train()
    killed.add_callback(Killer)
    with pytest.raises(KeyboardInterrupt):
        killed.train()
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(unbroken.model))
    assert not torch.equal(weights(killed.model), weights(unbroken.model))


def test_left_padding_moves_no_learnt_position(data, tmp_path):
    def run(data):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL))
        return outcome(trainer("DPO", tmp_path, data, model=model))

    assert_same_outcome(run(loader(data, "DPO", "left")), run(rows_for_trl("DPO")))


def test_rewards_are_predicted_pair_by_pair(data, tmp_path):
    model = model_for("Reward")
    sequences = [p["prompt_ids"] + p[key] for p in PAIRS for key in ("chosen_ids", "rejected_ids")]
    expected = [model(torch.tensor([ids])).logits.item() for ids in sequences]
    for layout in "rows", "budget":
        batches = loader(data, "Reward", layout)
        predicted = trainer("Reward", tmp_path, batches, model=model).predict(batches)
        assert predicted.predictions[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_datasets_work_as_in_trl(data, tmp_path, trls_own, kind):
    theirs = trainer(kind, tmp_path, rows_for_trl(kind))
    options = {"args": theirs.args, "processing_class": tokenizer()}
    options |= {"ref_model": theirs.ref_model} if kind == "DPO" else {}
    expected = trls_own(kind, False)["figures"]["eval_loss"]
    for train in rows_for_trl(kind), loader(data, kind, "packed"):
        made = getattr(ours, f"{kind}Trainer")(model_for(kind), train_dataset=train, **options)
        for held_out in rows_for_trl(kind), loader(data, kind, "budget"):
            assert made.evaluate(held_out)["eval_loss"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("bloom", "packed", {}),
        ("mpt", "shared", {}),
        ("lfm2", "shared", {**GROUPED, "layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_model_that_would_mix_answers_is_refused(data, tmp_path, kind, layout, options):
    def make(layout):
        config = transformers.AutoConfig.for_model(kind, **SMALL, **options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        return trainer("DPO", tmp_path, loader(data, "DPO", layout), model=model)

    with pytest.raises(sf.ConfigError, match=r"pairs\.rows"):
        make(layout).train()
    assert make("budget").train().global_step == 1


def test_an_encoder_gives_rewards_only_in_rows(data, tmp_path):
    def make(data):
        torch.manual_seed(0)
        config = transformers.BertConfig(**SMALL, **GROUPED, num_labels=1)
        model = transformers.BertForSequenceClassification(config)
        return trainer("Reward", tmp_path, data, model=model)

    with pytest.raises(sf.ConfigError, match=r"pairs\.rows"):
        make(loader(data, "Reward", "packed")).train()
    sides = loader(data, "Reward", "budget"), rows_for_trl("Reward")
    assert_same_outcome(*(outcome(make(one)) for one in sides))


def test_trainers_that_make_their_own_batches_are_refused_by_name():
    with pytest.raises(sf.ConfigError, match="GRPOTrainer"):
        from shardfeed.integrations.trl import GRPOTrainer  # noqa: F401

    class Mixed(LoaderTrainer, trl.KTOTrainer):
        pass

    with pytest.raises(sf.ConfigError, match="KTOTrainer"):
        Mixed()


@pytest.mark.parametrize(
    ("kind", "of", "options", "arguments", "advice"),
    [
        ("SFT", "DPO", {}, {}, "DPOTrainer"),
        ("DPO", "SFT", {}, {}, r"sf\.pairs"),
        ("SFT", "SFT", {"fields": "lm"}, {}, 'fields="hf"'),
        ("DPO", "DPO", {"fields": ("lm", "attention_mask")}, {}, 'fields="dpo"'),
        ("Reward", "Reward", {"fields": "hf"}, {}, 'fields="dpo"'),
        ("SFT", "SFT", {}, {"completion_only_loss": False}, "train_on="),
        ("SFT", "SFT", {}, {"max_length": 8}, r"max_length=8"),
    ],
)
def test_mistakes_are_named(data, tmp_path, kind, of, options, arguments, advice):
    with pytest.raises(sf.ConfigError, match=advice):
        trainer(kind, tmp_path, loader(data, of, "packed", **options), **arguments).train()
