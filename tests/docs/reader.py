"""What the manual takes its reader to have: small but real data, a model, and names for them."""

import contextlib
import io
import json
import os

import pyarrow as pa
import torch
from PIL import Image

import xla_data as xd
from tests.formats.files import megatron, parquet
from tests.support.fresh import ROOT
from tests.support.ray_cluster import add_node, ray_cluster
from tests.support.tokenizer import small_tokenizer

FEATURES = {"image": xd.Bytes(), "label": xd.Int64(), "x": xd.Float((13,))}
TEXTS = [f"Page {number} says this and that. " * 50 for number in range(1000)]
TRAIN_PY = """
import torch, xla_data as xd

def make():
    return xd.DataLoader(range(64), 8), lambda batch: torch.ones(8) @ batch.float()
"""


def write_records(folder):
    """As many as the largest batch in the manual."""
    Image.radial_gradient("L").resize((32, 32)).save(jpeg := io.BytesIO(), "JPEG")
    for shard in range(2):
        with xd.TFRecordWriter(folder / f"train-{shard:05}") as writer:
            for number in range(512):
                record = {"image": jpeg.getvalue(), "label": number % 2, "x": [number / 512] * 13}
                writer.write({**record, "boxes": [0.5] * 4, "input_ids": [7] * (1 + number % 100)})


def fill(bucket, records):
    bucket.put("web/0.parquet", parquet(pa.table({"text": TEXTS})))
    for suffix, data in zip(("bin", "idx"), megatron([[[7] * 2000]] * 200), strict=True):
        bucket.put(f"code.{suffix}", data)
    bucket.put("prices/0.csv", b"low,high\n" + b"1.5,2\n" * 16)
    for file in records.iterdir():
        bucket.put(file.name, file.read_bytes())
    for file in (ROOT / "tests/frozen/tfds/toy/1.0.0").iterdir():
        bucket.put(f"tensorflow_datasets/toy/1.0.0/{file.name}", file.read_bytes())


def furnish(folder, records):
    """The files in the reader's working folder."""
    (folder / "data").symlink_to(records)
    (folder / "train.tfrecord").symlink_to(records / "train-00000")
    (folder / "chat.jsonl").write_text('{"input_ids": [1, 2], "score": 0.5, "text": "Hi"}\n')
    (folder / "train.py").write_text(TRAIN_PY)
    (old := folder / "old-cache").mkdir()
    facts = {"count": 1, "compress": True, "max_files_per_folder": 1000}
    (old / "METADATA").write_text(json.dumps(facts))
    torch.save(torch.ones(2), old / "0.pt")


def decode(sample):
    return {**sample, "image": torch.tensor(Image.open(io.BytesIO(sample["image"])).size)}


def augment(sample, rng):
    return {**sample, "label": sample["label"] ^ int(rng.random() < 0.1)}


class Scalars(list):
    def add_scalar(self, tag, value, step):
        self.append((tag, value, step))


def names(on_xla):
    device = "cpu"
    if on_xla:
        import torch_xla

        device = torch_xla.device()
    model = torch.nn.Linear(13, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_fn = torch.nn.functional.cross_entropy

    def train_step(batch):
        optimizer.zero_grad()
        loss_fn(model(batch.get("x", torch.ones(1024, 13).to(device))), batch["label"]).backward()
        optimizer.step()

    records = xd.TFRecordDataset("data", FEATURES)
    dataset = xd.TFRecordDataset("data", {"x": FEATURES["x"], "label": xd.Int64()})
    documents = xd.TFRecordDataset("data", {"input_ids": xd.Int64((None,))})
    pairs = torch.utils.data.TensorDataset(torch.ones(256, 13), torch.zeros(256))
    return {
        "xd": xd,
        "torch": torch,
        "epochs": 2,
        "device": device,
        "model": model,
        "optimizer": optimizer,
        "loss_fn": loss_fn,
        "train_step": train_step,
        "features": FEATURES,
        "records": records,
        "decode": decode,
        "augment": augment,
        "dataset": dataset,
        "test_set": dataset,
        "pairs": pairs,
        "writer": Scalars(),
        "sentences": documents,
        "web": documents,
        "code": documents,
        "mean": 0.5,
        "std": 0.25,
        "loader": xd.DataLoader(dataset, 128, device=device),
        "torch_loader": torch.utils.data.DataLoader(pairs, 128),
    }


def for_frameworks():
    # Lightning asks torch_xla for the TPU's type at start-up, and cannot do without an answer.
    os.environ.update(HF_HUB_OFFLINE="1", TPU_ACCELERATOR_TYPE="v4-8")
    import lightning
    import transformers
    from lightning.pytorch.accelerators import XLAAccelerator
    from lightning.pytorch.strategies import SingleDeviceXLAStrategy

    class CpuPlugin(XLAAccelerator):
        """Lightning's own counts only TPU chips."""

        is_available = staticmethod(lambda: True)
        auto_device_count = parse_devices = staticmethod(lambda *_: 1)
        get_parallel_devices = staticmethod(lambda _: [torch.device("xla:0")])

    class Regression(torch.nn.Linear):
        def forward(self, x, label):
            return {"loss": (super().forward(x)[:, 0] - label).square().mean()}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.regression = Regression(13, 1)

        def training_step(self, batch):
            return self.regression(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return {
        "transformer": Regression(13, 1),
        "training_args": transformers.TrainingArguments(max_steps=2, optim="sgd", report_to="none"),
        "Model": Model,
        "lightning_trainer": lightning.Trainer(
            accelerator=CpuPlugin(), strategy=SingleDeviceXLAStrategy(0), max_steps=2, logger=False
        ),
    }


@contextlib.contextmanager
def surroundings(page, on_xla):
    """The names for one page's samples, and what must be running beside them."""
    with contextlib.ExitStack() as stack:
        if page == "loader":
            add_node(stack.enter_context(ray_cluster()), 1)
        if page == "devices":
            import torch_xla.runtime

            torch_xla.runtime.use_spmd()  # Its last sample cannot switch once tensors exist.
        tokenizer = {"tokenizer": small_tokenizer(TEXTS[:9])} if page == "language-models" else {}
        yield names(on_xla) | tokenizer | (for_frameworks() if page == "frameworks" else {})
