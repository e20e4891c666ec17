"""An image classifier: TFRecords on GCS, decoded once into a cache, and evaluated exactly.

Run: python examples/classify_digits.py gs://BUCKET/digits CACHE_FOLDER

It first writes scikit-learn's digits there as PNG files in TFRecords. A local folder works too.
"""

import argparse
import io

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import xla_data as xd
from xla_data.vision import CenterCrop

SHARDS = 4


def write_records(folder: str) -> None:
    digits = load_digits()
    numbers = np.arange(len(digits.target))
    for split, members in ("train", numbers[numbers % 5 > 0]), ("test", numbers[::5]):
        for shard in range(SHARDS):
            with xd.TFRecordWriter(f"{folder}/{split}-{shard:05d}-of-{SHARDS:05d}") as writer:
                for number in members[shard::SHARDS]:
                    png = io.BytesIO()
                    Image.fromarray((digits.images[number] * 15).astype(np.uint8)).save(png, "PNG")
                    writer.write({"image": png.getvalue(), "label": digits.target[number]})


def decoded(folder: str, cache: str, split: str) -> xd.CachedDataset:
    records = xd.TFRecordDataset(f"{folder}/{split}-*", {"image": xd.Bytes(), "label": xd.Int64()})
    return xd.CachedDataset(records.map(CenterCrop(8, fraction=1)), f"{cache}/{split}")


def drop_pixels(sample: dict, rng: np.random.Generator) -> dict:
    return {**sample, "image": sample["image"] * torch.from_numpy(rng.random((8, 8)) > 0.05)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("cache")
    args = parser.parse_args()
    write_records(args.folder)

    # Random transforms go after the cache, so that each epoch draws them anew.
    augmented = decoded(args.folder, args.cache, "train").map(drop_pixels, random=True)
    train = xd.DataLoader(
        augmented, global_batch_size=64, shuffle=True, seed=0, drop_last=True, device="xla"
    )
    test = xd.DataLoader(
        decoded(args.folder, args.cache, "test"), global_batch_size=64, pad_last=True, device="xla"
    )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 10))
    model.to(train.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=12)
    for _ in range(15):
        for batch in train:
            optimizer.zero_grad()
            # Images travel as uint8 and are normalised on the device.
            logits = model(batch["image"] / 255 - 0.5)
            nn.functional.cross_entropy(logits, batch["label"]).backward()
            optimizer.step()
        schedule.step()

    # The last batch is padded to the same shape, and the mask leaves its extra rows out.
    correct = seen = torch.zeros((), dtype=torch.int64).to(test.device)
    with torch.no_grad():
        for batch, mask in test:
            hits = model(batch["image"] / 255 - 0.5).argmax(dim=1) == batch["label"]
            correct, seen = correct + (hits & mask).sum(), seen + mask.sum()
    print(f"accuracy {correct.item() / seen.item():.4f} on {seen.item()} images")


if __name__ == "__main__":
    main()
