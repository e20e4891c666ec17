"""Lightning's DDP and Fabric with our loader and with torch's. `two_ranks` runs these."""

from functools import partial

import lightning
import torch
import torch.utils.data as tud
from lightning.fabric.accelerators import XLAAccelerator
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint

import xla_data as xd
from tests.integrations.data import Counted, Numbers, OwnHalf, ids, packed, record_stream
from xla_data.integrations.lightning import LightningLoader

XLAAccelerator.auto_device_count = staticmethod(lambda: 0)  # torch_xla is there, and no TPU.

DATA = list(range(40))
# Each takes a folder.
LOADERS = {
    "batch_size": lambda _: xd.DataLoader(DATA, 4, shuffle=True),
    "our dataset": lambda _: xd.DataLoader(Counted(40), 4, shuffle=True, num_workers=0),
    "global": lambda _: xd.DataLoader(DATA, global_batch_size=8, shuffle=True),
    "sampler": lambda _: xd.DataLoader(DATA, 4, sampler=tud.DistributedSampler(DATA)),
    "iterable": lambda _: xd.DataLoader(Numbers(40), global_batch_size=8),
    "own half": lambda _: xd.DataLoader(OwnHalf(40), 4),
    "records": lambda folder: xd.DataLoader(record_stream(folder, 40), 4, True, drop_last=True),
}
EARLY = {name: LOADERS[name](None) for name in ("batch_size", "our dataset", "global")}
"""Built before the ranks exist."""
STOPS = [2, 5, 7]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch):
        self.seen.append(ids(batch).tolist())
        return self.weight.square()

    def validation_step(self, batch):
        self.validated += batch.tolist()

    def predict_step(self, batch):
        return batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class TakingAnIterator(Module):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


class Data(lightning.LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.train_dataloader = make


def trainer(callbacks=(), **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    options = {"max_epochs": 2, "enable_checkpointing": saves, **quiet, **options}
    return lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", callbacks=list(callbacks), **options
    )


def fit(loader, **options):
    module = Module()
    trainer(**options).fit(module, loader)
    return module.seen


def each_way(folder, name):
    make = partial(LOADERS[name], folder)
    torch.manual_seed(torch.distributed.get_rank())
    loaders = [make(), Data(lambda: LightningLoader(make()))]
    if name in EARLY:
        next(iter(EARLY[name]))
        loaders += [EARLY[name], LightningLoader(EARLY[name]), Data(make)]
    return list(map(fit, loaders))


def as_stock():
    def run(kind):
        torch.manual_seed(0)
        module, data = Module(), DATA[:37]
        weighted = tud.WeightedRandomSampler([1] * 37, 37, generator=torch.Generator())
        trainer().fit(module, kind(data, 4, shuffle=True), kind(data, 4))
        unsharded = fit(kind(data, 4), use_distributed_sampler=False)
        return module.seen, module.validated, fit(kind(data, 4, sampler=weighted)), unsharded

    return {"stock": run(tud.DataLoader), "ours": run(xd.DataLoader)}


def short_last_batch():
    return fit(xd.DataLoader(Counted(37), 4, num_workers=0), max_epochs=1)


def resume(folder, name, make, kind=Module, **options):
    folder = folder / f"lightning {name}"
    savers = [ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]
    savers.append(ModelCheckpoint(folder, "{step}-closed", save_top_k=-1))
    runs = []
    for start in [None, *STOPS, "5-closed"]:
        module, path = kind(), start and folder / f"step={start}.ckpt"
        trainer([] if start else savers, **options).fit(module, make(), ckpt_path=path)
        runs.append(module.seen)
    return runs


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = batch_indices[0]


def predict():
    results = []
    for loader in [
        xd.DataLoader(DATA[:37], 4),
        xd.DataLoader(Counted(33), 4, drop_last=True, num_workers=0),
        xd.DataLoader(Counted(37), global_batch_size=8, drop_last=True, num_workers=0),
    ]:
        writer = Writer("epoch")
        results.append([trainer([writer]).predict(Module(), loader), writer.indices])
    return results


def with_fabric(folder):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    loaders = [fabric.setup_dataloaders(LOADERS[name](folder)) for name in EARLY]
    return [[batch.tolist() for _ in range(2) for batch in loader] for loader in loaders]


def wrapped():
    try:
        return fit(LightningLoader(xd.MpDeviceLoader(xd.DataLoader(DATA, 4), "cpu")))
    except xd.XlaDataError as error:
        return str(error)


def resumed(folder):
    """The arguments of `resume`."""
    names = ["batch_size", "our dataset", "own half", "records"]
    runs = {name: {"make": partial(LOADERS[name], folder)} for name in names}
    runs["dataloader_iter"] = {**runs["records"], "kind": TakingAnIterator}
    runs["packed"] = {"make": lambda: xd.DataLoader(packed(), 4, steps=5, num_workers=0)}
    runs["limited"] = {"make": lambda: xd.DataLoader(Numbers(80), global_batch_size=8)}
    runs["limited"]["limit_train_batches"] = 5
    return runs


def cases(folder):
    for name in LOADERS:
        yield f"lightning once {name}", partial(each_way, folder, name)
    for name, options in resumed(folder).items():
        yield f"lightning resume {name}", partial(resume, folder, name, **options)
    yield "lightning as stock", as_stock
    yield "lightning short", short_last_batch
    yield "lightning predict", predict
    yield "lightning fabric", partial(with_fabric, folder)
    yield "lightning wrapped", wrapped
