"""Our Transformers `Trainer`. `two_ranks` runs these."""

from functools import partial

import torch
import torch.utils.data as tud
import transformers

import xla_data as xd
from tests.integrations.data import Numbers, packed, record_stream
from xla_data.integrations.transformers import Trainer


def sample(number):
    return {"input_ids": torch.tensor(number), "labels": torch.tensor(number)}


def damaged(row):
    if row["input_ids"] == 30:
        raise OSError("bad record")
    return row


class Samples(Numbers):
    def __iter__(self):
        return map(sample, super().__iter__())


DATA = [sample(number) for number in range(37)]
EVALUATED = {
    "dataset": lambda: [{**row, "unused": "text"} for row in DATA],
    "our dataset": lambda: xd.as_dataset(DATA),
    "iterable": lambda: Samples(37),
    "batch_size": lambda: xd.DataLoader(DATA, 5),
    "shuffle": lambda: xd.DataLoader(DATA, 6, shuffle=True),
    "pad_last": lambda: xd.DataLoader(DATA, global_batch_size=12, pad_last=True),
    "sampler": lambda: xd.DataLoader(DATA, 6, sampler=tud.RandomSampler(DATA)),
    "distributed sampler": lambda: xd.DataLoader(DATA, 4, sampler=tud.DistributedSampler(DATA)),
    "whole on each rank": lambda: xd.DataLoader(DATA, global_batch_size=8, rank=0, world_size=1),
}
# Each takes a folder.
TRAINED = {
    "batch_size": lambda _: xd.DataLoader(DATA, 4, shuffle=True),
    "packed": lambda _: xd.DataLoader(packed(), global_batch_size=8, num_workers=0),
    "records": lambda folder: xd.DataLoader(record_stream(folder), 4, shuffle=True, seed=1),
}
STOPS = [2, 5, 7]


class Model(torch.nn.Module):
    """Its loss is the mean of a batch's numbers, and its predictions are those numbers."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_ids, labels=None, num_items_in_batch=None, **_):
        self.seen.append(input_ids.tolist())
        loss = input_ids.sum() / (num_items_in_batch or input_ids.numel())
        return {"loss": loss + 0 * self.weight, "logits": input_ids.float()}


def trainer(folder, arguments=None, **options):
    settings = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "optim": "sgd"}
    settings |= {"label_names": ["labels"], "per_device_eval_batch_size": 4, **(arguments or {})}
    made = Trainer(Model(), transformers.TrainingArguments(folder, **settings), **options)
    made.remove_callback(transformers.PrinterCallback)
    return made


def labels_of(prediction):
    return {"labels": sorted(prediction.label_ids.tolist())}


def evaluate(folder, name):
    made = trainer(folder, eval_loader=EVALUATED[name](), compute_metrics=labels_of)
    runs = [made.evaluate() for _ in range(2)]
    predictions = made.predict(EVALUATED[name]()).predictions.tolist()
    return [[[run["eval_loss"], run["eval_labels"]] for run in runs], predictions]


def evaluate_in_other_ways(folder):
    calls = []

    def by_batch(prediction, compute_result):
        calls.append([prediction.label_ids.tolist(), compute_result])
        return {}

    loader = xd.DataLoader(DATA[:9], 4)
    trainer(folder, {"batch_eval_metrics": True}, compute_metrics=by_batch).evaluate(loader)
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 1, "save_strategy": "no"}
    loaders = {"train_loader": xd.DataLoader(DATA, 4), "eval_loader": {"a": loader, "b": DATA[7:8]}}
    made = trainer(folder, arguments, **loaders)
    made.train()
    logs = {key: value for entry in made.state.log_history for key, value in entry.items()}
    return {"calls": calls, "losses": [logs["eval_a_loss"], logs["eval_b_loss"]]}


def errors(folder):
    made, found = trainer(folder), []
    bad = xd.as_dataset(DATA).map(damaged)
    stock = partial(made.evaluate, tud.DataLoader(DATA))
    for call in [partial(made.evaluate, bad), partial(made.predict, bad), made.train, stock]:
        try:
            found.append(call())
        except (OSError, xd.XlaDataError) as error:
            found.append(str(error))
    return found


def resume(folder, name):
    runs, output = [], folder / f"trainer {name}"
    for start in [None, *STOPS]:
        arguments = {"max_steps": 10, "save_steps": 1, "save_strategy": "no" if start else "steps"}
        made = trainer(output, arguments, train_loader=TRAINED[name](folder))
        made.train(start and str(output / f"checkpoint-{start}"))
        made.accelerator.wait_for_everyone()
        runs.append(made.model.seen)
    return runs


def cases(folder):
    for name in EVALUATED:
        yield f"trainer evaluate {name}", partial(evaluate, folder, name)
    for name in TRAINED:
        yield f"trainer resume {name}", partial(resume, folder, name)
    yield "trainer other ways", partial(evaluate_in_other_ways, folder)
    yield "trainer errors", partial(errors, folder)
