import os
import re
import subprocess
import sys

import pytest
import torch

import xla_data as xd
from tests.formats.files import jsonl
from tests.support import gcs
from tests.support.fresh import ROOT, run_python
from tests.support.tokenizer import small_tokenizer

pytestmark = pytest.mark.xla


def accuracy(output):
    return float(re.search(r"accuracy (\S+)", output)[1])


def test_the_migrated_script_learns():
    assert accuracy(run_python("examples/migrate.py").stdout) >= 0.93


def test_the_classifier_reaches_95_percent_from_gcs(tmp_path):
    with gcs.emulator():
        output = run_python("examples/classify_digits.py", "gs://bucket/digits", tmp_path).stdout
    assert accuracy(output) >= 0.95
    assert "on 360 images" in output
    assert len(xd.CachedDataset(None, tmp_path / "test")) == 360


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def run_until(prefix, arguments, devices):
    env, output = {**os.environ, "CPU_NUM_DEVICES": str(devices)}, ""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=env, text=True, stdout=subprocess.PIPE) as child:
        try:
            while not (line := child.stdout.readline()).startswith(prefix):
                assert line, f"it ended early:\n{output}"
                output += line
        finally:
            child.kill()
    return output


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Transformers 5.27 needs Python 3.11")
def test_the_language_model_resumes_on_other_devices_with_the_same_losses(tmp_path):
    from examples import language_model as example

    texts = [text for page in ROOT.glob("docs/*.md") for text in page.read_text().split("\n\n")]
    (tmp_path / "text.jsonl").write_bytes(jsonl({"text": text} for text in texts))
    (tokenizer := small_tokenizer(texts)).save_pretrained(tmp_path)
    arguments = [example.__file__, tmp_path / "text.jsonl", tmp_path / "run.pt"]
    arguments += ["--tokenizer", tmp_path, "--steps", 24]
    killed = losses(run_until("step 14 ", arguments, devices=4))
    output = run_python(*arguments, devices=2).stdout
    assert re.search(r"after step [12]0 on 2 devices", output)

    # The same training in plain torch, without a stop.
    model, expected = example.new_model(len(tokenizer)), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    rows = example.packed_text(str(tmp_path / "text.jsonl"), tokenizer)
    loader = xd.DataLoader(rows, example.BATCH, shuffle=True, seed=0, steps=24, num_workers=0)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        expected[step] = loss.item()
    assert killed | losses(output) == pytest.approx(expected, abs=2e-3)
    assert expected[24] < expected[1] - 0.3
