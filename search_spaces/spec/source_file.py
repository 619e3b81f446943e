"""A pretrained model as the one file that a study keeps: an archive of its config, its tokenizer and its weights.

Nothing is unpickled, and no code from the Hub runs.
"""

import errno
import io
import json
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors.torch
import torch

from models.pretrained.counts import Counts
from models.pretrained.source import Source
from tasks.errors import BadInput, first_line
from tasks.reading.content import Content, written_by
from tasks.reading.data_file import DataFile
from tasks.reading.files import Files

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
_WEIGHTS = "model.safetensors"
_INDEX_OF_SHARDS = "model.safetensors.index.json"
_SMALL_FILES = (
    *(CONFIG, "generation_config.json", TOKENIZER, "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"),
)
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")


@contextmanager
def library() -> Iterator[Any]:
    """Imports `transformers` and yields it, with its progress bars and warnings off until the block ends."""
    try:
        import transformers
    except ImportError:
        raise BadInput("A pretrained model needs an extra: pip install 'loopstudy[pretrained]'.") from None
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


class Loaded(NamedTuple):
    """A pretrained model in memory, with its counts of parameters and FLOPs, and its tokenizer.json."""

    source: Source
    counts: Counts
    tokenizer: bytes


class SourceFile(DataFile):
    """A pretrained model's archive. A space gives the model's folder, or `NAME` or `NAME@REVISION` on the Hub."""

    @classmethod
    def add_to(cls, files: Files, path: Path, written: str) -> str:
        if path.is_dir():
            return files.add_content(_archive(path, written), f"{path.resolve().name}.tar")
        if path.is_file() and path.suffix == ".tar":  # a study's copy
            return files.add(path)
        on_the_hub = _HUB_NAME.fullmatch(written)
        if path.exists() or not on_the_hub:
            raise BadInput(f"{written} is neither a model's folder nor a name on the Hugging Face Hub.")

        def download() -> str:
            folder = _download(on_the_hub["name"], on_the_hub["revision"])
            name = f"{on_the_hub['name'].replace('/', '--')}@{folder.name}"  # the folder is named after the commit
            return files.add_content(_archive(folder, written), f"{name}.tar")

        return files.pinned(f"the model {written}", download)

    @property
    def model_name(self) -> str:
        """The model's name for messages. For a model from the Hub, it ends in the revision."""
        return self.name.removesuffix(".tar")

    def loaded(self) -> Loaded:
        return _load(self)

    def members(self, weights: bool) -> Iterator[tuple[str, bytes]]:
        """The name and the content of each file of weights in the archive, or with `weights` off, of each other."""
        content = self.content()
        readable: Any = io.BytesIO(content) if isinstance(content, bytes) else content
        readable.seek(0)
        with tarfile.open(fileobj=readable, mode="r:") as archive:
            members = archive.getmembers()
        for member in members:
            is_wanted = member.name.endswith(".safetensors") if weights else member.name in _SMALL_FILES
            if is_wanted:
                yield member.name, content[member.offset_data : member.offset_data + member.size]


def _download(name: str, revision: str | None) -> Path:
    """Downloads a model into the Hub's cache, and returns its folder there.

    The config is fetched and checked first, so that a refusal need not wait for the weights.
    """
    with library():
        from huggingface_hub import errors, hf_hub_download, snapshot_download
    try:
        config = Path(hf_hub_download(name, CONFIG, revision=revision))
        _config_of(config.read_bytes(), name)
        wanted = [*_SMALL_FILES, _INDEX_OF_SHARDS, "model*.safetensors"]
        return Path(snapshot_download(name, revision=config.parent.name, allow_patterns=wanted, ignore_patterns="*/*"))
    except BadInput:
        raise
    except errors.GatedRepoError:
        raise BadInput(f"{name} is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN.") from None
    except Exception as error:  # the Hub's errors and those of its HTTP client share no base class
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise BadInput(f"The disk has too little room to download {name}. Set HF_HOME elsewhere.") from None
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            at = f" at the revision {revision}" if revision else ""
            problem = f"the Hugging Face Hub gives no model of that name{at} (HTTP {cause.response.status_code})"
        else:
            problem = (
                f"the Hugging Face Hub cannot be reached, and this machine has no copy: {first_line(cause or error)}"
            )
        raise BadInput(f"{name} is no folder here, and {problem}.") from None


def _archive(folder: Path, name: str) -> Content:
    """A tar archive of a model's folder. It holds no dates, so that equal files give an equal archive."""
    if not (folder / CONFIG).is_file():
        raise BadInput(f"{name} has no {CONFIG}. Give a folder that save_pretrained has written.")
    _config_of((folder / CONFIG).read_bytes(), name)
    paths = [folder / each for each in (*_SMALL_FILES, *_files_of_weights(folder, name)) if (folder / each).is_file()]
    made = {} if (folder / TOKENIZER).is_file() else {TOKENIZER: _converted_tokenizer(folder, name)}

    def add(archive: tarfile.TarFile, member_name: str, file: IO[bytes]) -> None:
        member = tarfile.TarInfo(member_name)
        member.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        archive.addfile(member, file)

    def write(out: IO[bytes]) -> None:
        with tarfile.open(fileobj=out, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for member_name, data in made.items():
                add(archive, member_name, io.BytesIO(data))
            for path in paths:
                with path.open("rb") as file:
                    add(archive, path.name, file)

    return written_by(write)


def _files_of_weights(folder: Path, name: str) -> list[str]:
    """The names of the safetensors files in a model's folder: the single one, or all shards."""
    if (folder / _WEIGHTS).is_file():
        return [_WEIGHTS]
    if not (folder / _INDEX_OF_SHARDS).is_file():
        raise BadInput(
            f"{name} has no weights in safetensors. Pickled ones, such as pytorch_model.bin, can run code and are not "
            "read. If you trust them, load them yourself and give the folder that save_pretrained writes."
        )
    try:
        shard_by_weight = json.loads((folder / _INDEX_OF_SHARDS).read_bytes())["weight_map"]
        shards = sorted({Path(each).name for each in shard_by_weight.values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"The {_INDEX_OF_SHARDS} of {name} is damaged: {first_line(error)}.") from None
    for shard in shards:
        if not (folder / shard).is_file():
            raise BadInput(f"{name} lacks {shard}, which its {_INDEX_OF_SHARDS} names.")
    return shards


def _converted_tokenizer(folder: Path, name: str) -> bytes:
    """The `tokenizer.json` of a model that has its tokenizer only in an older form."""
    if not any((folder / each).is_file() for each in ("vocab.json", "tokenizer.model")):
        raise BadInput(f"{name} has no {TOKENIZER}. Save its tokenizer into the same folder.")
    with library() as transformers:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return str(tokenizer.backend_tokenizer.to_str()).encode()
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"{name} has no {TOKENIZER}, and none can be made: {first_line(error)}.") from None


def _config_of(data: bytes, name: str) -> Any:
    """The `transformers` config from the content of a config.json. Raises BadInput unless the model is causal."""
    try:
        settings = dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise BadInput(f"The {CONFIG} of {name} is damaged: {first_line(error)}.") from None
    with library() as transformers:
        kind = str(settings.get("model_type"))
        if kind not in transformers.CONFIG_MAPPING:
            if "auto_map" in settings:
                raise BadInput(f"{name} needs remote code, and no code from the Hub is run.")
            raise BadInput(f"{name} has the model_type {kind}, which transformers {transformers.__version__} lacks.")
        if "quantization_config" in settings:
            raise BadInput(f"{name} is quantized. Give the model that it was made from.")
        # These can name a kernel on the Hub, which the library would fetch and run.
        settings = {key: value for key, value in settings.items() if "_implementation" not in key}
        try:
            config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"The {CONFIG} of {name} is damaged: {first_line(error)}.") from None
        is_an_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not settings.get("is_decoder")
        if is_an_encoder or config.is_encoder_decoder:
            raise BadInput(f"{name} is an encoder, or has one. The source must be a causal language model.")
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise BadInput(f"{name} has the model_type {kind}, which is no causal language model.")
    return config


@lru_cache(maxsize=2)
def _load(file: SourceFile) -> Loaded:
    """Loads the model in an archive. That is named by its content, so one load serves all trials and studies."""
    name = file.model_name
    try:
        small = dict(file.members(weights=False))
        config = _config_of(small[CONFIG], name)
        # The caller may be in the middle of building a network on another device, or from a seed.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            model = _model_of(file, config)
            source = Source(model, _start_tokens(small[TOKENIZER], name))
    except BadInput:
        raise
    except (tarfile.TarError, KeyError, safetensors.SafetensorError) as error:
        raise BadInput(f"{name} is no model, or it is damaged: {first_line(error)}.") from None
    except ValueError as error:
        raise BadInput(f"{name} {first_line(error)}.") from None
    return Loaded(source, Counts(source), small[TOKENIZER])


def _model_of(file: SourceFile, config: Any) -> Any:
    """The `transformers` model in float32, with the archive's weights. Raises ValueError if one is missing."""
    weights: dict[str, torch.Tensor] = {}
    for _, data in file.members(weights=True):
        weights |= safetensors.torch.load(data)
    with library() as transformers:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            experts_implementation="eager",  # plain products, which torch's counter sees
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if lacking := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ValueError(f"lacks {len(lacking)} of the weights that its {CONFIG} calls for, such as {lacking[0]}")
    return model


def _start_tokens(tokenizer: bytes, name: str) -> list[int]:
    """The tokens that the tokenizer puts before a text."""
    import tokenizers

    try:
        own = tokenizers.Tokenizer.from_buffer(tokenizer)
        own.no_padding()
        encoding = own.encode("a")
    except Exception as error:  # the library raises nothing narrower
        raise BadInput(f"The {TOKENIZER} of {name} is damaged: {first_line(error)}.") from None
    first_of_the_text = [*encoding.special_tokens_mask, 0].index(0)
    return list(encoding.ids[:first_of_the_text])
