"""A trial of a pretrained model as a folder that `transformers` loads with no code of ours."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from models.loop import Run
from models.looped import outputs_of
from models.pretrained.source import TOLERANCE
from models.pretrained.unrolled import unrolled, why_no_plain_layers
from search_spaces.spec.model_kinds import PretrainedConfig
from search_spaces.spec.source_file import CONFIG, library
from search_spaces.spec.trial import TrialConfig
from study.record.folder import Folder
from study.record.storage import user_path
from study.training.checkpoint import Checkpoint
from tasks.errors import BadInput, first_line


class PlainModel(NamedTuple):
    trial: str
    folder: str
    layers: int


def write_plain_model(study: Folder, name: str, destination: str) -> PlainModel:
    """Writes a trial's model with its loop unrolled into layers. `destination` gets all of it or nothing.

    `name` is a trial's id, or an arm's name for its winner.
    """
    target = user_path(destination)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{destination} exists, and is not an empty folder. Name another.")
    snapshot = study.snapshot()
    trial = snapshot.trial(name)
    config = TrialConfig.of(trial.config, snapshot.files)
    model = config.model
    if not isinstance(model, PretrainedConfig):
        raise BadInput(f"--transformers needs a model of kind pretrained, and {trial.id} has a {model.kind}.")
    refusal = f"{trial.id} cannot be written as plain layers"
    if model.loop.halts:
        raise BadInput(f"{refusal}: its loop halts, so the number of its layers depends on the input.")
    if why := why_no_plain_layers(model):
        raise BadInput(f"{refusal}: {why}.")

    checkpoint = Checkpoint.from_bytes(study.checkpoint(snapshot.study, trial))
    network: Any = checkpoint.load_model(snapshot.files)[0]
    unrolls = config.scored_unrolls(config.layout.hardest)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent)
    except OSError as error:
        raise BadInput(f"Cannot write {destination}: {error.strerror}.") from None
    with scratch, library():
        draft = Path(scratch.name, "model")
        unrolled(network, unrolls).save_pretrained(draft)
        for member, content in model.source.members(weights=False):
            if member != CONFIG:
                (draft / member).write_bytes(content)
        for weights in draft.glob("*.safetensors"):  # transformers lets only their owner read them
            shutil.copymode(draft / CONFIG, weights)
        if why := _why_logits_differ(draft, network, config, unrolls):
            raise BadInput(f"{refusal}: {why}. Its layers may depend on their number in the list.")
        draft.replace(target)
    window = network.window
    return PlainModel(trial.id, str(target), len(window.stem) + unrolls * len(window.looped) + len(window.coda))


@torch.no_grad()
def _why_logits_differ(folder: Path, network: Any, config: TrialConfig, unrolls: int) -> str:
    """Loads the folder as a user would, and says how its logits differ from the loop's. Empty if they agree."""
    batch = config.example()
    looped_logits = outputs_of(network, batch, Run(unrolls))[0]
    with library() as transformers:
        try:
            plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        except Exception as error:  # transformers raises nothing narrower
            return f"transformers does not load them ({first_line(error)})"
    plain_logits = plain(network.with_start_tokens(batch.tokens), use_cache=False).logits[:, -batch.answers :]
    if torch.allclose(looped_logits, plain_logits, rtol=TOLERANCE, atol=TOLERANCE):
        return ""
    return f"they give logits that are off by {float((looped_logits - plain_logits).abs().max()):.2g}"
