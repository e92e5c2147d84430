"""Lets commands be typed like `vllm serve`: with a positional MODEL, vLLM's flag names, and `--` before extra flags."""

import os
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperOption

from launcher.config.parsing import flag_name
from launcher.config.vllm_options import IMPLIED, RENAMED, SHORT_FLAGS, advice_for
from topology.errors import Refused

VLLM_ARG = "--vllm-arg"
API_KEY = "--api-key"
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")
PASS_ON = "put it after `--`, which makes vLLM the engine"


class VllmStyleCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        takes_value = {flag: not option.is_flag for option in options for flag in option.opts + option.secondary_opts}
        return super().parse_args(ctx, rewrite(args, takes_value) if VLLM_ARG in takes_value else args)


def rewrite(args: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """Rewrites a command line to use only our own flags. `takes_value` says, for each of them, if it takes a value."""
    from_vllm = []  # these go first, so that --prefill-tp wins over --tensor-parallel-size
    own = []
    files: list[str] = []
    models: list[str] = []
    keys: list[str] = []
    after_key: list[str] = []  # words that follow a key: vLLM's `--api-key a b`, or else the model
    follows_key = False

    def add_positional(word: str) -> None:
        (files if _is_config_file(word) else models).append(word)

    words = iter(args)
    for word in words:
        if follows_key and not word.startswith("-") and not _is_config_file(word):
            keys.append(word)
            after_key.append(word)
            continue
        follows_key = word in (API_KEY, "--api_key")
        if word == "--":
            rest = list(words)
            while rest and not rest[0].startswith("-"):
                add_positional(rest.pop(0))
            own += [f"{VLLM_ARG}={each}" for each in rest]
        elif not word.startswith("-"):
            add_positional(word)
        else:
            flag, equals_sign, value = word.partition("=")
            if flag not in takes_value:
                flag = SHORT_FLAGS.get(flag, flag.replace("_", "-"))
            values = iter([value]) if equals_sign else words
            if flag == "--config":
                files.append(_value_of(flag, values))
            elif flag == API_KEY:
                keys.append(_value_of(flag, values))
            elif takes_value.get(flag):
                own += [flag, _value_of(flag, values)]
            elif flag in takes_value:
                own.append(flag + equals_sign + value)
            else:
                from_vllm += _translate(flag, values, bool(equals_sign), takes_value)

    if after_key and not models and "--model" not in own:
        # Do not guess: a key mistaken for a model would be printed, and sent to the hub.
        needs_model = not files and "--url" not in own and "--unset" not in takes_value
        if len(after_key) > 1 or not (needs_model or os.path.isdir(os.path.expanduser(after_key[0]))):
            raise Refused(
                f"The word after {API_KEY} KEY may be a key or the model. Put {API_KEY} or --model before it."
            )
        keys.remove(after_key[0])
        models += after_key
    own += [f"{API_KEY}={key}" for key in keys]
    if len(models) + ("--model" in own) > 1:
        raise Refused(
            f"{models[-1]!r} would be a second model. Give one MODEL or --model; a config file's name ends in .yaml, "
            "and each option takes one value."
        )
    return [*from_vllm, *(f"--model={model}" for model in models), *own, "--", *files]


def _is_config_file(word: str) -> bool:
    """A folder or a hub name is a model. So is a weights file, which planning refuses with a clearer error."""
    path = os.path.expanduser(word)
    suffix = Path(word).suffix.lower()
    if os.path.isdir(path) or suffix in WEIGHT_SUFFIXES:
        return False
    return suffix in CONFIG_SUFFIXES or os.path.exists(path)


def _value_of(flag: str, values: Iterator[str]) -> str:
    value = next(values, None)
    if value is None:
        raise Refused(f"{flag} needs a value.")
    return value


def _translate(flag: str, values: Iterator[str], has_value: bool, takes_value: Mapping[str, bool]) -> list[str]:
    """Translates a vLLM flag into ours, or raises Refused with advice."""
    negated = flag.startswith("--no-")
    name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
    ours = [flag_name(path) for path in RENAMED.get(name, ())]
    if ours and takes_value[ours[0]] and not negated:
        value = _value_of(flag, values)
        return [word for each in ours for word in (each, value)]
    if ours and not takes_value[ours[0]] and not has_value:
        return [each.replace("--", "--no-") if negated else each for each in ours]
    if IMPLIED.get(name) == (not negated) and not has_value:
        return []

    if advice := advice_for(name.partition(".")[0], PASS_ON):
        raise Refused(f"{flag} is vLLM's option, and not disagg's: {advice}.")
    known = [*takes_value, *(flag_name((each,)) for each in RENAMED)]
    nearest = get_close_matches(flag, known, n=1, cutoff=0.8)
    guess = f" Did you mean {nearest[0]}?" if nearest else ""
    raise Refused(f"No such option: {flag}.{guess} If it is vLLM's, {PASS_ON}.")
