"""Finds a model's files: in a local folder, in the Hugging Face cache, or on the hub, in that order.

All files come from the same commit as the cached config.json. snapshot_download is not used, because it silently
returns an incomplete cache when it cannot list the repository. huggingface_hub is slow to import and not always needed,
so it is imported inside the functions.
"""

import io
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from topology.errors import Refused

log = logging.getLogger(__name__)
ProgressCallback = Callable[[int, int], None]  # bytes done, bytes in all

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"  # ModelOpt's, in checkpoints that have no quantization_config
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER = "tokenizer.json"
VOCABULARIES = (TOKENIZER, "tekken.json", "vocab.json", "vocab.txt", "tokenizer.model", "tiktoken.model", "*.tiktoken")
CHAT_ENCODERS = "encoding/encoding_*.py"  # Python code that DeepSeek ships instead of a chat template
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
OTHER_WEIGHT_FORMATS = ("consolidated", "adapter")  # prefixes of other safetensors files, which are skipped
DOWNLOAD_THREADS = 8
LISTING_SECONDS = 5  # timeout for listing a repository; after it, a cached model is used as is
COMMIT = re.compile("[0-9a-f]{40}")
# Every file that either engine may read. Other files, such as a trainer's logs, are not hashed and may change.
WEIGHT_PATTERNS = ("*.safetensors", "*model*.bin", "consolidated*.pt*", "*.gguf", "*.index.json")
TEXT_PATTERNS = (
    *(CONFIG, QUANT_CONFIG, TOKENIZER_CONFIG, "generation_config.json", "*_config.json", "params.json"),
    *(*VOCABULARIES, "merges.txt", "special_tokens_map.json", "added_tokens.json", "tokenizer*", "vocab*", "*.model"),
    *("chat_template.jinja", "chat_template.*", "additional_chat_templates/*.jinja", CHAT_ENCODERS),
)
CODE_PATTERN = "*.py"  # it runs only with --trust-remote-code
TOKENIZER_CODE = ("tokenization*.py", "configuration*.py")


class ModelUnavailable(Refused):
    """The model could not be fetched from the hub. `disagg plan` can continue without it; a launch cannot."""


def resolve_commit(model: str, revision: str | None) -> str | None:
    """Resolves a revision to a commit hash; None for a local folder. With no revision, the cached commit is kept."""
    if _local_folder(model, revision):
        return None
    if revision and not COMMIT.fullmatch(revision):
        with suppress(ModelUnavailable):  # a branch may have moved; if the hub is down, use the cached commit
            return _fetch_config(model, revision).name
    return _snapshot_folder(model, revision).name


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Reads config.json. As in vLLM, a missing quantization_config is taken from hf_quant_config.json.

    For a hub model, this also fetches the other small files, so that the planner can check the tokenizer.
    """
    folder = _local_folder(model, revision)
    if folder is None:
        folder = _snapshot_folder(model, revision)
        with suppress(ModelUnavailable):  # allow offline use; if hf_quant_config.json is missed, loading fails
            fetch_files(model, folder, [*TEXT_PATTERNS, *TOKENIZER_CODE])
    config = _read_json(folder / CONFIG, "Point --model at a Hugging Face checkpoint")
    if not config.get("quantization_config") and (quantization := read_optional_json(folder / QUANT_CONFIG)):
        config["quantization_config"] = {"quant_method": "modelopt"} | quantization
    return config


def read_optional_json(path: Path) -> dict[str, Any]:
    return _read_json(path, "Correct it, or download it again") if path.exists() else {}


def download(
    model: str,
    revision: str | None = None,
    *,
    weights: bool,
    tokenizer: bool = True,
    on_progress: ProgressCallback | None = None,
) -> Path:
    """Returns a folder with the model's config, and with its safetensors and its tokenizer if those are wanted."""
    folder = _local_folder(model, revision)
    if folder is None:
        folder = _snapshot_folder(model, revision) if weights else _tokenizer_folder(model, revision)
        if tokenizer:
            _fetch_text_files(model, folder)
        if weights and _missing_weights(folder):
            _fetch_weights(model, folder, on_progress)
    if weights and (missing := _missing_weights(folder)):
        raise Refused(f"{model} lacks {missing}. Use a complete safetensors checkpoint, or --load-format dummy.")
    return folder


def download_adapter(adapter: str, config: str, weights: str) -> Path:
    """Returns a LoRA adapter's folder. The other arguments are the names of its files."""
    if os.path.isdir(adapter):
        return Path(adapter)
    if os.path.exists(adapter) or adapter.startswith(("/", ".", "~")) or adapter.count("/") != 1:
        raise Refused(f"{adapter} is neither a folder nor a hub name like org/adapter.")
    folder = _snapshot_folder(adapter, None, config)
    if not (folder / weights).exists():
        fetch_files(adapter, folder, [weights])
    return folder


def absolute_location(model: str) -> str:
    """Makes a local model path absolute, so that it is valid in every process. Hub names are returned unchanged."""
    folder = os.path.expanduser(model)  # unlike Path's methods, these never raise
    return str(Path(folder).absolute()) if os.path.isdir(folder) else model


def find_folder(model: str, revision: str | None, cache: Path | None = None) -> Path | None:
    """The model's local folder, or its snapshot folder in the hub cache (named by commit). Uses no network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    try:
        return _cached_folder(model, revision, cache) or _partial_snapshot(model, revision, cache)
    except ValueError:  # not a hub name
        return None


def draft_weight_files(folder: Path) -> dict[str, Path]:
    """A draft model's files, under names that differ from those of the model that it drafts for."""
    return {f"draft/{name}": path for name, path in weight_files_by_name(folder).items()}


def weight_files(folder: Path) -> list[Path]:
    """The files that the index names; or else model.safetensors; or else whatever safetensors there are."""
    if (folder / WEIGHTS_INDEX).exists():
        weight_map = _read_json(folder / WEIGHTS_INDEX, "Download the checkpoint again").get("weight_map", {})
        return [folder / name for name in sorted(set(weight_map.values()))]
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith(OTHER_WEIGHT_FORMATS))


def weight_files_by_name(folder: Path) -> dict[str, Path]:
    """The weights that the built-in engine reads, with the files that describe them."""
    paths = {os.path.relpath(path, folder): path for path in weight_files(folder)}
    return paths | present_files(folder, [WEIGHTS_INDEX, QUANT_CONFIG])


def text_files(folder: Path, trust_remote_code: bool) -> dict[str, Path]:
    """The model's config, tokenizer, chat templates and generation defaults, and its own code if that may run."""
    return present_files(folder, [*TEXT_PATTERNS, CODE_PATTERN] if trust_remote_code else TEXT_PATTERNS)


def present_files(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """The files that match, by their names within the folder."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {str(path.relative_to(folder)): path for path in paths if path.is_file()}


def _missing_weights(folder: Path) -> str | None:
    paths = weight_files(folder)
    if not paths:
        return "*.safetensors files (.bin weights are never loaded)"
    return next((path.name for path in paths if not path.exists()), None)


def _local_folder(model: str, revision: str | None = None) -> Path | None:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise Refused(f"--revision is for a model on the hub, and {model} is a folder. Leave it out.")
        return path.absolute()
    if path.is_file():
        raise Refused(f"{model} is a file; give --model the checkpoint's folder.")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise Refused(f"There is no folder {model}. Give --model a checkpoint's folder, or a hub name like org/model.")
    return None


def _snapshot_folder(model: str, revision: str | None, config: str = CONFIG) -> Path:
    """The revision's snapshot folder in the hub cache, downloading `config` if needed. Its name is the commit."""
    with _hub_errors(model):
        cached = _cached_folder(model, revision, config=config)
    return cached or _fetch_config(model, revision, config)


def _tokenizer_folder(model: str, revision: str | None) -> Path:
    """vLLM's --tokenizer may name a repository that has a tokenizer and no config.json."""
    try:
        return _snapshot_folder(model, revision)
    except Refused:
        with suppress(Refused):
            return _snapshot_folder(model, revision, TOKENIZER_CONFIG)
        raise


def _cached_folder(model: str, revision: str | None, cache: Path | None = None, config: str = CONFIG) -> Path | None:
    import huggingface_hub as hub

    path = hub.try_to_load_from_cache(model, config, cache_dir=cache, revision=revision)
    return Path(path).parent if isinstance(path, str) else None


def _partial_snapshot(model: str, revision: str | None, cache: Path | None) -> Path | None:
    """Finds a snapshot with no config.json, as in vLLM's --download-dir, which receives only the weights."""
    from huggingface_hub.file_download import repo_folder_name

    if cache is None or revision is None:
        return None
    folder = cache / repo_folder_name(repo_id=model, repo_type="model") / "snapshots" / revision
    return folder if folder.is_dir() else None


def _fetch_config(model: str, revision: str | None, config: str = CONFIG) -> Path:
    """Returns the revision's folder in the cache."""
    import huggingface_hub as hub

    with _hub_errors(model):
        _list_files(model, revision)  # fails at once without a network, where a download would retry for half a minute
        path = hub.hf_hub_download(model, config, revision=revision, tqdm_class=_progress_bar(lambda _: None))
    return Path(path).parent


def _fetch_text_files(model: str, folder: Path) -> None:
    try:
        fetch_files(model, folder, [*TEXT_PATTERNS, *TOKENIZER_CODE])
    except ModelUnavailable as error:
        if not present_files(folder, VOCABULARIES):
            raise
        if not (folder / "generation_config.json").exists():
            log.warning("%s Going on without generation_config.json, and its defaults and EOS ids.", error)


def _fetch_weights(model: str, folder: Path, on_progress: ProgressCallback | None) -> None:
    fetch_files(model, folder, [WEIGHTS_INDEX])
    fetch_files(model, folder, [path.name for path in weight_files(folder)] or [WEIGHTS], on_progress)
    if not weight_files(folder):
        fetch_files(model, folder, ["*.safetensors"], on_progress)


def _list_files(model: str, revision: str | None) -> list[str]:
    """The repository's file names. Empty if the hub or mirror responds but cannot list them."""
    from huggingface_hub import errors, model_info

    try:
        files = model_info(model, revision=revision, timeout=LISTING_SECONDS).siblings
    except (errors.HfHubHTTPError, json.JSONDecodeError):
        return []
    return [each.rfilename for each in files or ()]


def fetch_files(model: str, folder: Path, patterns: list[str], on_progress: ProgressCallback | None = None) -> None:
    """Downloads the matching files that `folder`, a snapshot in the cache, lacks. Raises ModelUnavailable."""
    import huggingface_hub as hub

    def is_wanted(name: str) -> bool:
        matches = any(fnmatch(name, each) and name.count("/") == each.count("/") for each in patterns)
        is_other_format = name.startswith(OTHER_WEIGHT_FORMATS) and name not in patterns
        return matches and not is_other_format and not (folder / name).exists()

    def size_of(name: str) -> int:
        with _if_present():
            return hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=folder.name)).size or 0
        return 0

    def fetch(name: str) -> None:
        def advance(num_bytes: int) -> None:
            # a file may have two progress bars: downloaded and written
            bytes_done[name] = max(bytes_done[name], num_bytes)
            if on_progress:
                on_progress(min(sum(bytes_done.values()), total), total)

        with _if_present():
            path = hub.hf_hub_download(model, name, revision=folder.name, tqdm_class=_progress_bar(advance))
            advance(Path(path).stat().st_size)

    with _hub_errors(model), ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
        # If a mirror cannot list the repository, try each pattern that has no wildcard as a file name.
        names = _list_files(model, folder.name) or [each for each in patterns if "*" not in each]
        bytes_done = dict.fromkeys(filter(is_wanted, names), 0)
        total = sum(threads.map(size_of, bytes_done)) if on_progress else 0
        list(threads.map(fetch, bytes_done))


@contextmanager
def _if_present() -> Iterator[None]:
    """Suppresses 404s. Checks the status, as mirrors may omit the header that huggingface_hub uses to detect them."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        yield
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if not (isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404):
            raise


def _progress_bar(on_bytes: Callable[[int], None]) -> Any:
    """A tqdm subclass that draws nothing and calls `on_bytes`. huggingface_hub has no other progress hook."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            if self.unit == "B":
                on_bytes(int(self.n))

    return Bar


def _read_json(path: Path, remedy: str) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}. {remedy}.") from None
    except ValueError as error:
        raise Refused(f"{path} is not valid JSON ({error}). {remedy}.") from None
    if not isinstance(data, dict):
        raise Refused(f"{path} does not hold a JSON object. {remedy}.")
    return data


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise Refused(f"{model!r} is neither a folder nor a hub name like org/model. Check --model.") from None
    except errors.RemoteEntryNotFoundError:
        raise Refused(f"{model} has no config.json on the hub. Use a Hugging Face transformers checkpoint.") from None
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.GatedRepoError):
            why = f"it is gated. Accept its terms at https://huggingface.co/{model} and set HF_TOKEN"
        elif isinstance(cause, errors.RevisionNotFoundError):
            raise Refused(f"{model} has no such branch, tag or commit on the hub. Check --revision.") from None
        elif isinstance(cause, errors.RepositoryNotFoundError):
            why = "there is no such folder, and no such model on the hub. Check the name; a private one needs HF_TOKEN"
        else:
            detail = str(cause or error).strip().partition("\n")[0].rstrip(".")
            why = f"{detail}. Check the network, HF_TOKEN and HF_HUB_OFFLINE, or give --model a folder"
        raise ModelUnavailable(f"Cannot fetch {model}: {why}.") from None
