"""`model(**batch).loss` must be the loss of the documents run one by one."""

import pytest
import torch
import transformers

import xla_data as xd

EOS, LENGTH = 1, 16
SIZES = {"vocab_size": 64, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": EOS}
LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, **SIZES}
LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**LLAMA),
    "qwen": lambda: transformers.Qwen2Config(**LLAMA),
    "gpt2": lambda: transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **SIZES),
    "sliding window": lambda: transformers.MistralConfig(sliding_window=3, **LLAMA),
}
OPERATIONS = {
    "pack": lambda source: xd.pack(source, LENGTH, eos=EOS, layout="transformers"),
    "bucket": lambda source: xd.bucket(source, [LENGTH], eos=EOS, layout="transformers"),
}


def model_of(name):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()


def documents(*lengths):
    """Every other one has a prompt of two tokens that is no target."""
    generator, made = torch.Generator().manual_seed(0), []
    for number, length in enumerate(lengths):
        tokens = torch.randint(2, 64, (length,), generator=generator).tolist()
        prompt = {"labels": [-100, -100, *tokens[2:]]} if number % 2 else {}
        made.append({"input_ids": tokens, "title": "not for the model", **prompt})
    return made


def separate_loss(model, source):
    total = count = 0
    for document in source:
        tokens = torch.tensor([[*document["input_ids"], EOS]])
        targets = torch.tensor([*document.get("labels", document["input_ids"]), EOS])[1:]
        logits = model(tokens).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += int((targets != -100).sum())
    return total / count


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_loss_is_that_of_separate_documents(name, operation):
    model, source = model_of(name), documents(7, 5, 1, 4, 15, 3, 9)
    (batch,) = xd.DataLoader(OPERATIONS[operation](source), 8, num_workers=0)
    assert model(**batch).loss.item() == pytest.approx(separate_loss(model, source), rel=1e-5)
    assert all(value is False or value.shape[1:] == (LENGTH,) for value in batch.values())


def torch_loader(dataset, **options):
    return torch.utils.data.DataLoader(dataset, 8, **options)


@pytest.mark.parametrize(
    "load",
    [
        lambda rows, _: xd.DataLoader(rows.map(dict), 8, executor="process", num_workers=1),
        lambda rows, _: xd.DataLoader(rows.map(dict, batched=True).map(dict), 8, num_workers=0),
        lambda rows, _: xd.DataLoader(xd.concat([rows.select([0]), rows.select([1, 2])]), 8),
        lambda rows, _: xd.DataLoader(xd.mix([rows, rows], [1, 1]), 8),
        lambda rows, folder: xd.DataLoader(xd.CachedDataset(rows, folder), 8, num_workers=0),
        lambda rows, _: torch_loader(rows, num_workers=1),
        lambda rows, _: torch_loader(rows, collate_fn=transformers.default_data_collator),
    ],
    ids=["map", "batched map", "concat", "mix", "cache", "torch's loader", "Trainer's collator"],
)
def test_documents_stay_apart_however_the_rows_are_batched(load, tmp_path):
    model, source = model_of("llama"), documents(7, 5, 1, 4, 15, 3)
    (batch,) = load(OPERATIONS["pack"](source), tmp_path)
    assert model(**batch).loss.item() == pytest.approx(separate_loss(model, source), rel=1e-5)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_tokenizers_own_padding_is_no_part_of_a_document(operation):
    padded = [
        {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [7, 8, 9, 0], "attention_mask": [1, 1, 1, 0]},
    ]
    (found,), (expected,) = (
        xd.DataLoader(OPERATIONS[operation](source), 2) for source in (padded, [[5, 6], [7, 8, 9]])
    )
    assert repr(found) == repr(expected)


@pytest.mark.xla
@pytest.mark.parametrize(
    ("name", "operation"),
    [("llama", "pack"), ("qwen", "pack"), ("gpt2", "pack"), ("llama", "bucket")],
)
def test_xla_gives_that_loss_with_one_compile(name, operation):
    import torch_xla
    from torch_xla.debug import metrics

    # A row of one whole document needs no mask, which must not give it a graph of its own.
    model, source = model_of(name), documents(15, 6, 7, 4)
    rows = [[0], [1, 2], [3]] if operation == "pack" else [[0], [1], [2], [3]]
    expected = [separate_loss(model, [source[at] for at in row]) for row in rows]
    model.to(torch_xla.device())
    torch_xla.sync(wait=True)
    before = metrics.counter_value("UncachedCompile") or 0
    with torch.no_grad():
        loader = xd.DataLoader(OPERATIONS[operation](source), 1, device="xla")
        losses = [model(**batch).loss for batch in loader]
    assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-4)
    assert metrics.counter_value("UncachedCompile") - before == 1
