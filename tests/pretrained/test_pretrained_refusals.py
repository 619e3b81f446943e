"""Bad input for a pretrained model exits with 2, and names its cause."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from sources import write_source, write_tokenizer
from support import command, free_port, study
from test_pretrained_studies import write


def refusal(capsys, space, *more):
    status, _, error = command(capsys, "launch", "--space", space, "--out", space.parent / "runs", *more)
    assert status == 2
    assert not (space.parent / "runs").exists()
    return error


def edit_config(folder, **settings):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text(encoding="utf-8")) | settings), encoding="utf-8")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1000])


DAMAGES = {
    "needs remote code": lambda folder: edit_config(folder, model_type="own", auto_map={"AutoModel": "own.Model"}),
    "Pickled ones": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "is an encoder": lambda folder: edit_config(folder, model_type="bert"),
    "is quantized": lambda folder: edit_config(folder, quantization_config={"bits": 4}),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "config.json of": lambda folder: (folder / "config.json").write_text("{"),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "it is damaged": lambda folder: cut_short(folder / "model.safetensors"),
    "lacks 9 of the weights": lambda folder: edit_config(folder, num_hidden_layers=7),
    "its weights have rows for 320": lambda folder: write_tokenizer(folder, size=330),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_source_that_cannot_be_used(tmp_path, capsys, source, book, cause):
    folder = shutil.copytree(source(), tmp_path / "model")
    DAMAGES[cause](folder)
    assert cause in refusal(capsys, write(tmp_path, folder, book))


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("need 7 layers, and the source has 6", ["model.stem=4", "model.depth=3"]),
        ("a context of 161 tokens is beyond the 160", ["task.context=161"]),
        ("another tokenizer", ["task.tokenizer=bytes"]),
        ("knows only the tokens of its own tokenizer", ["task={kind: pointer}", "train.data=null"]),
        ("the arm main does not train", ["ladder=[0.5]", "confirm.target=3"]),
        ("share weights", ["budget.steps=1", "stages=[{freeze: [head]}]"]),
    ],
)
def test_settings_that_do_not_fit_the_source(tmp_path, capsys, source, book, cause, settings):
    flags = [word for setting in settings for word in ("--set", setting)]
    assert cause in refusal(capsys, write(tmp_path, source(), book), *flags)


def test_the_sources_own_tokenizer_may_be_named(tmp_path, capsys, source, book):
    space = write(tmp_path, source(), book, task={"kind": "text", "tokenizer": str(source())})
    assert command(capsys, "launch", "--space", space, "--dry-run")[0] == 0


def test_a_model_whose_layers_share_more_than_one_state(tmp_path, capsys, book, monkeypatch):
    from transformers import LlamaModel

    folder = write_source(tmp_path / "model", rms_norm_eps=1e-3)
    plain = LlamaModel.forward

    def with_a_skip_connection(self, *args, **kwargs):
        states = []
        with (
            self.layers[0].register_forward_hook(lambda layer, inputs, output: states.append(output)),
            self.layers[3].register_forward_pre_hook(lambda layer, inputs: (inputs[0] + states[0],)),
        ):
            return plain(self, *args, **kwargs)

    monkeypatch.setattr(LlamaModel, "forward", with_a_skip_connection)
    assert "is more than a list of layers" in refusal(capsys, write(tmp_path, folder, book))


def test_a_disk_without_room_for_the_source(tmp_path, capsys, source, book, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert "has 100 kB free" in refusal(capsys, write(tmp_path, source(), book))


class _HasNothing(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
def test_a_hub_that_lacks_the_name_or_cannot_be_reached(tmp_path, book):
    def error_with(port, offline):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": offline, "HF_HOME": str(tmp_path / "hub")}
        return study("launch", "--space", write(tmp_path, "no/such", book), "--dry-run", status=2, env=hub).err

    with HTTPServer(("127.0.0.1", 0), _HasNothing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert "gives no model of that name" in error_with(server.server_port, None)
        server.shutdown()
    assert "cannot be reached, and this machine has no copy" in error_with(free_port(), "1")
