"""A JAX classifier on every device of a job, with the loader's position in an Orbax checkpoint.

Run: python examples/train_jax.py CHECKPOINT_FOLDER

Stop it and run it again, on any number of devices, and it goes on with the next batch.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import xla_data as xd

STEPS, SAVE_EVERY = 300, 100


def logits(weights, images):
    return (images / 16) @ weights["w"] + weights["b"]


@jax.jit
def train_step(weights, batch):
    def loss(weights):
        wanted = jax.nn.one_hot(batch["label"], 10)
        return -(wanted * jax.nn.log_softmax(logits(weights, batch["image"]))).sum(1).mean()

    return jax.tree.map(lambda value, slope: value - slope, weights, jax.grad(loss)(weights))


def main(folder: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    samples = [{"image": image, "label": n} for image, n in zip(images, labels, strict=True)]
    train, test = xd.as_dataset(samples).split([0.8, 0.2])

    mesh = Mesh(np.array(jax.devices()), ("data",))
    options = {"global_batch_size": 64, "device": NamedSharding(mesh, PartitionSpec("data"))}
    loader = xd.DataLoader(train, shuffle=True, seed=0, steps=STEPS, drop_last=True, **options)
    weights = {"w": np.zeros((64, 10), np.float32), "b": np.zeros(10, np.float32)}
    weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))

    with ocp.CheckpointManager(folder.absolute()) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            parts = {"weights": ocp.args.StandardRestore(weights), "loader": ocp.args.JsonRestore()}
            saved = checkpoints.restore(done, args=ocp.args.Composite(**parts))
            weights = saved.weights
            loader.load_state_dict(saved.loader)
        for step, batch in enumerate(loader, done + 1):
            weights = train_step(weights, batch)
            if step % SAVE_EVERY == 0:
                state = ocp.args.JsonSave(loader.state_dict())
                parts = {"weights": ocp.args.StandardSave(weights), "loader": state}
                checkpoints.save(step, args=ocp.args.Composite(**parts))

    correct = 0
    for batch, mask in xd.DataLoader(test, pad_last=True, **options):
        correct += jnp.sum((logits(weights, batch["image"]).argmax(1) == batch["label"]) & mask)
    print(f"accuracy {correct / len(test):.4f} after steps {done + 1} to {STEPS}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
