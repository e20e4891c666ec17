"""Trains a small Llama straight from raw text, sharded over all devices by SPMD.

Run: CPU_NUM_DEVICES=4 PJRT_DEVICE=CPU python examples/language_model.py "text/*.parquet" run.pt

The files are Parquet or JSON Lines with a column "text", on disk or in a bucket. Kill the script
and run it again, on another number of devices if you like. It carries on from its last checkpoint
with the batches and losses that it would have had.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import xla_data as xd

LENGTH, BATCH, SAVE_EVERY = 64, 16, 10


def packed_text(paths: str, tokenizer):
    """Nothing is read here: documents are tokenised, filtered and packed as training needs them."""
    dataset = xd.ParquetDataset if paths.endswith(".parquet") else xd.JsonlDataset
    documents = (
        dataset(paths, columns=["text"])
        .stream()
        .map(lambda batch: tokenizer(batch["text"]), batched=True)
        .filter(lambda document: len(document["input_ids"]) >= 8)
    )
    return xd.pack(documents, LENGTH, eos=tokenizer.eos_token_id, layout="transformers")


def new_model(vocabulary: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, **sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a pattern of files")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--tokenizer", default="gpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    xr.use_spmd()
    devices = xr.global_runtime_device_count()
    mesh = xs.Mesh(np.arange(devices), (devices,), ("data",))
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    loader = xd.DataLoader(
        packed_text(args.text, tokenizer),
        global_batch_size=BATCH,
        shuffle=True,
        seed=0,
        steps=args.steps,
        device="xla",
        input_sharding=xs.ShardingSpec(mesh, ("data", None)),
    )
    model = new_model(len(tokenizer)).to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    done = 0
    if args.checkpoint.exists():
        saved = xd.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["data"])
        done = saved["step"]
    print(f"starting after step {done} on {devices} devices", flush=True)

    for step, batch in enumerate(loader, done + 1):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        # Reading a value back waits for the device, so a real job would do it rarely.
        print(f"step {step} loss {loss.item():.4f}", flush=True)
        if step % SAVE_EVERY == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            xd.save({**state, "data": loader.state_dict(all_ranks=True)}, args.checkpoint)


if __name__ == "__main__":
    main()
