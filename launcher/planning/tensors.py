"""Lists a model's tensors without downloading weights: from safetensors headers, or else from transformers.

The index file's `total_size` is not used, since it can disagree with the files.
"""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import lru_cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from disagg.checkpoint.headers import TensorHeader
from disagg.checkpoint.hub import WEIGHTS, WEIGHTS_INDEX, fetch_files, weight_files
from disagg.models.base import ConfigJson
from launcher.text import first_sentence

META_MODEL_SCRIPT = Path(__file__).parents[1] / "vllm" / "meta_model.py"
HUB_THREADS = 32
TRANSFORMERS_TIMEOUT = 300

Headers = dict[str, TensorHeader]


class NoHeaders(Exception):
    """The safetensors headers cannot be read. The message says why."""


@dataclass(frozen=True)
class MetaModel:
    shapes: dict[str, list[int]]  # unquantized shapes, even if the config is quantized
    text_config: ConfigJson  # with transformers' defaults filled in


def read_headers(model: str, folder: Path, hub_seconds: float) -> Headers:
    """Reads local headers, or else fetches them. `folder` is a model folder or a hub snapshot. Raises NoHeaders."""
    from huggingface_hub import parse_local_safetensors_file_metadata

    try:
        paths = weight_files(folder)
        missing = next((path.name for path in paths if not path.exists()), None)
        if paths and not missing:
            return _headers_of([parse_local_safetensors_file_metadata(path) for path in paths])
        if not Path(model).expanduser().is_dir():
            # ThreadPool has daemon threads, unlike ThreadPoolExecutor, so a stalled hub cannot block exit.
            with ThreadPool(1) as thread:
                return thread.apply_async(_headers_on_hub, (model, folder)).get(hub_seconds)
    except Exception as error:  # huggingface_hub and its HTTP client raise many kinds
        raise NoHeaders(first_sentence(str(error)) or "the hub took too long") from None
    raise NoHeaders(f"the folder lacks {missing or '*.safetensors files'}")


@lru_cache(maxsize=2)
def _headers_on_hub(model: str, folder: Path) -> Headers:
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    fetch_files(model, folder, [WEIGHTS_INDEX])
    names = [str(path.relative_to(folder)) for path in weight_files(folder)] or [WEIGHTS]
    # Check that the server supports Range requests. Otherwise huggingface_hub would read whole shards into memory.
    url = hub.hf_hub_url(model, names[0], revision=folder.name)
    with hub.get_session().stream("GET", url, headers=build_hf_headers() | {"Range": "bytes=0-7"}) as response:
        if response.status_code != 206:
            raise NoHeaders(f"the hub answers {response.status_code} when asked for the start of {names[0]}")
    with ThreadPool(HUB_THREADS) as threads:
        read = partial(hub.parse_safetensors_file_metadata, model, revision=folder.name)
        return _headers_of(threads.map(read, names, chunksize=1))


def _headers_of(files: list[Any]) -> Headers:
    return {name: TensorHeader(each.dtype, tuple(each.shape)) for file in files for name, each in file.tensors.items()}


def meta_model(hf_config: ConfigJson) -> MetaModel | None:
    """Builds the model on transformers' meta device, in a subprocess (slow). None if transformers cannot."""
    return _build_meta_model(json.dumps(hf_config)) if "model_type" in hf_config else None


@lru_cache(maxsize=2)
def _build_meta_model(config_json: str) -> MetaModel | None:
    command = [sys.executable, "-P", str(META_MODEL_SCRIPT)]
    try:
        result = subprocess.run(
            command, input=config_json, capture_output=True, text=True, timeout=TRANSFORMERS_TIMEOUT, check=True
        )
    except subprocess.SubprocessError:
        return None
    return MetaModel(**json.loads(result.stdout.splitlines()[-1]))
