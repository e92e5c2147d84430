"""Lists the tensors of any model, and downloads no weights: from safetensors headers, or else from transformers.

An index's `total_size` is not used, as nothing checks it against the files.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any

from disagg.checkpoint.hub import DOWNLOAD_THREADS, WEIGHTS, WEIGHTS_INDEX, find_folder, weight_files
from disagg.models.base import ConfigJson
from topology.errors import Refused

META_MODEL_SCRIPT = Path(__file__).parents[1] / "vllm" / "meta_model.py"
MAX_METADATA_BYTES = 100 << 20  # safetensors' own limit on a header
FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
HUB_TIMEOUT = 30
TRANSFORMERS_TIMEOUT = 300

ReadStart = Callable[[int], bytes]  # gives the first so many bytes of a file


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    packed_bytes: int | None = None  # if it is stored quantized; a tensor of floats is loaded in the model's dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class MetaModel:
    tensors: tuple[TensorInfo, ...]  # not quantized, whatever the config says
    text_config: ConfigJson  # with transformers' defaults filled in


def stored_tensors(model: str, revision: str | None) -> tuple[TensorInfo, ...]:
    """What the checkpoint's headers list. Empty if it has no safetensors, or they cannot be read."""
    folder = find_folder(model, revision)
    if folder is None:
        return ()
    try:
        paths = weight_files(folder)
        if paths and all(path.exists() for path in paths):
            return _parse_headers(partial(_read_file_start, path) for path in paths)
        return () if Path(model).expanduser().is_dir() else _tensors_on_hub(model, commit=folder.name)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, Refused):
        return ()


def _parse_headers(files: Iterable[ReadStart]) -> tuple[TensorInfo, ...]:
    with ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
        headers = list(threads.map(_read_header, files))
    tensors = {}
    for header in headers:
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            packed_bytes = None if entry["dtype"] in FLOAT_DTYPES else int(end - start)
            tensors[name] = TensorInfo(name, tuple(map(int, entry["shape"])), packed_bytes)
    return tuple(tensors.values())


def _read_header(read_start: ReadStart) -> Any:
    """A safetensors file begins with the length of a JSON header, and then the header."""
    length = int.from_bytes(read_start(8), "little")
    if length > MAX_METADATA_BYTES:
        raise ValueError("not a safetensors file")
    return json.loads(read_start(8 + length)[8:])


def _read_file_start(path: Path, num_bytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(num_bytes)


@lru_cache(maxsize=2)
def _tensors_on_hub(model: str, commit: str) -> tuple[TensorInfo, ...]:
    try:
        index = json.loads(_read_hub_start(model, commit, WEIGHTS_INDEX, MAX_METADATA_BYTES))
        names = sorted(set(index["weight_map"].values()))
    except FileNotFoundError:
        names = [WEIGHTS]
    return _parse_headers(partial(_read_hub_start, model, commit, name) for name in names)


def _read_hub_start(model: str, commit: str, name: str, num_bytes: int) -> bytes:
    """Hangs up once it has enough. The hub's own reader would fetch a whole file from a mirror that ignores Range."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hub.hf_hub_url(model, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes=0-{num_bytes - 1}"}
    content = bytearray()
    try:
        with hub.get_session().stream("GET", url, headers=headers, timeout=HUB_TIMEOUT) as response:
            if response.status_code == 404:
                raise FileNotFoundError(name)
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) >= num_bytes:
                    break
    except HTTPError as error:
        raise ConnectionError(name) from error
    return bytes(content[:num_bytes])


def meta_model(hf_config: ConfigJson) -> MetaModel | None:
    """The model as transformers builds it, which takes seconds. None if transformers does not know it."""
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
    found = json.loads(result.stdout.splitlines()[-1])
    tensors = tuple(TensorInfo(name, tuple(shape)) for name, shape in found["shapes"].items())
    return MetaModel(tensors, found["text_config"])
