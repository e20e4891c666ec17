"""Trains with each framework on the XLA device: straight through, resumed, and into bad data.

A program of its own, because the frameworks keep global state and patch torch.
"""

import sys
from pathlib import Path

import accelerate
import lightning
import torch
import torch_xla
import torch_xla.debug.metrics
import transformers
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceXLAStrategy, XLAStrategy
from transformers.integrations.tpu import tpu_spmd_dataloader

import xla_data as xd
from tests.support.fresh import report
from xla_data.integrations.lightning import LightningLoader
from xla_data.integrations.transformers import Trainer

HAS_TRAINER = sys.version_info >= (3, 11)  # as Transformers 5.27 needs
FOLDER = Path(sys.argv[1])
EPOCHS, STEPS = 3, 4


class Rows:
    """Row n is filled with n. `read` and `bad` are on the class, out of the state's sight."""

    read, bad = [], None

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, n):
        Rows.read.append(int(n))
        if n == Rows.bad:
            raise KeyError(f"row {n} is damaged")
        return {"input_ids": torch.full((4,), n), "labels": torch.full((4,), n)}


def make_loader(device="xla"):
    return xd.DataLoader(
        Rows(), global_batch_size=2, shuffle=True, seed=5, num_workers=0, device=device
    )


def note(seen, batch):
    assert batch["input_ids"].device.type == "xla"
    seen.append(batch["input_ids"].cpu()[:, 0].tolist())


def regression_loss(model, batch):
    return (model(batch["input_ids"] / 8)[:, 0] - batch["labels"][:, 0]).square().mean()


def with_accelerate(seen, resume):
    accelerator = accelerate.Accelerator()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader())
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(FOLDER / f"accelerate-{resume}")
    step = resume or 0
    for epoch in range(step // STEPS, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            note(seen, batch)
            accelerator.backward(regression_loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if not resume and Rows.bad is None and step in (6, 8):
                accelerator.save_state(FOLDER / f"accelerate-{step}", safe_serialization=False)
    return model.weight


def tiny_gpt():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=8, n_positions=4, n_embd=4, n_layer=0, n_head=1, embd_pdrop=0
    )
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config)


def with_transformers(seen, resume, device="xla"):
    class Noting(Trainer):
        def training_step(self, model, inputs, *rest):
            note(seen, inputs)
            return super().training_step(model, inputs, *rest)

    arguments = transformers.TrainingArguments(
        FOLDER / "transformers",
        num_train_epochs=EPOCHS,
        learning_rate=0.05,
        lr_scheduler_type="constant",
        optim="sgd",
        save_strategy="no" if resume or Rows.bad is not None else "steps",
        save_steps=2,
        disable_tqdm=True,
        report_to="none",
    )
    model = tiny_gpt()
    trainer = Noting(model, arguments, train_loader=make_loader(device))
    trainer.train(str(FOLDER / f"transformers/checkpoint-{resume}") if resume else None)
    return model.transformer.wpe.weight


def with_transformers_uploading(seen, resume):
    return with_transformers(seen, resume, device=None)


class CpuPlugin(XLAAccelerator):
    """Lightning's XLA accelerator counts only TPU chips."""

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def parse_devices(devices):
        return 1

    @staticmethod
    def get_parallel_devices(devices):
        return [torch_xla.device()]


def with_lightning(seen, resume, make=make_loader):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            note(seen, batch)
            return regression_loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    saving, folder = not resume and Rows.bad is None, FOLDER / make.__name__
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    at_epoch_end = ModelCheckpoint(folder, "{step}-closed", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator=CpuPlugin(),
        strategy=SingleDeviceXLAStrategy(0),
        devices=1,
        max_epochs=EPOCHS,
        callbacks=[saver, at_epoch_end] if saving else [],
        enable_checkpointing=saving,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=FOLDER,
    )
    module = Module()
    path = folder / f"step={resume}.ckpt" if resume else None
    trainer.fit(module, LightningLoader(make()), ckpt_path=path)
    return module.model.weight


def make_stream_loader():
    features = {name: xd.Int64((4,)) for name in ("input_ids", "labels")}
    stream = xd.TFRecordStream(FOLDER / "rows.tfrecord", features)
    return xd.DataLoader(stream, 2, shuffle=True, seed=5, device="xla")


def with_lightning_stream(seen, resume):
    return with_lightning(seen, resume, make_stream_loader)


def observe(train, resume=None, bad=None):
    torch.manual_seed(0)
    Rows.read, Rows.bad, seen = [], bad, []
    try:
        weights = train(seen, resume).detach().cpu().flatten().tolist()
    except KeyError as error:
        return {"seen": seen, "error": str(error)}
    return {"seen": seen, "weights": weights, "read": sorted(Rows.read)}


loader = make_loader(None)
order = [batch["input_ids"][:, 0].tolist() for _ in range(EPOCHS) for batch in loader]
report(order=order)
trainers = [with_transformers, with_transformers_uploading] if HAS_TRAINER else []
for train in (with_accelerate, *trainers, with_lightning):
    runs = {"whole": observe(train), "6": observe(train, 6), "8": observe(train, 8)}
    runs["bad"] = observe(train, bad=order[2][0])
    report(**{train.__name__.removeprefix("with_"): runs})
report(lightning_closed_epoch=observe(with_lightning, "8-closed"))

with xd.TFRecordWriter(FOLDER / "rows.tfrecord") as writer:
    for n in range(2 * STEPS):
        writer.write(Rows()[n])
report(lightning_stream=[observe(with_lightning_stream, at)["seen"] for at in (None, 2, 6, 8)])

# These two paths need several TPU chips to train, so only their treatment of the loader is run.
adapted = LightningLoader(make_loader())
report(left_alone=XLAStrategy().process_dataloader(adapted) is adapted)
if HAS_TRAINER:  # Release 0.1 wrote a rank's state as it was.
    path = FOLDER / "transformers/checkpoint-6/xla_data_state_0.pt"
    released = ("version", "epoch", "step", "seed", "settings", "cursor")
    torch.save({key: torch.load(path)[key] for key in released} | {"version": 1}, path)
    report(released_checkpoint=observe(with_transformers, 6)["seen"])

torch_xla.debug.metrics.clear_all()
list(XLAStrategy().process_dataloader(LightningLoader(make_loader(None))))
report(steps_ended=torch_xla.debug.metrics.counter_value("MarkStep"))
torch_xla.distributed.spmd.set_global_mesh(torch_xla.distributed.spmd.get_1d_mesh("fsdp"))
arguments = transformers.TrainingArguments(FOLDER, report_to="none")
if HAS_TRAINER:
    trainer = Trainer(torch.nn.Linear(1, 1), arguments, train_loader=make_loader(None))
    kwargs = tpu_spmd_dataloader(trainer.get_train_dataloader())._parallel_loader_kwargs
    report(fsdp=kwargs["input_sharding"].partition_spec)

skipping = accelerate.skip_first_batches(accelerate.Accelerator().prepare(make_loader(None)), 2)
skipped = []
for batch in skipping:
    note(skipped, batch)
report(skipping=skipped)

if HAS_TRAINER:
    rows = [{"input_ids": torch.full((4,), n), "labels": torch.full((4,), n)} for n in range(7)]
    evaluator = Trainer(tiny_gpt(), arguments)
    padded = xd.DataLoader(rows, global_batch_size=4, pad_last=True)
    whole = transformers.Trainer(tiny_gpt(), arguments).evaluate(rows)["eval_loss"]
    report(losses=[whole, *(evaluator.evaluate(data)["eval_loss"] for data in (padded, rows))])
    Rows.bad = 5
    try:
        evaluator.evaluate(Rows())
    except KeyError as error:
        report(evaluation_error=str(error))
    Rows.bad = None

if HAS_TRAINER:
    for state in FOLDER.glob("transformers/*/xla_data_state_*"):
        state.unlink()
    try:
        with_transformers([], 6)
    except xd.XlaDataError as error:
        report(no_state=str(error))
    del transformers.Trainer.get_resumed_dataloader

try:
    Trainer(torch.nn.Linear(1, 1), arguments, train_loader=make_loader())
except xd.XlaDataError as error:
    report(too_old=str(error))
