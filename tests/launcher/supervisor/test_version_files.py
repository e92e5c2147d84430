"""Which files make a version, and which instances may serve it. No process is started."""

import shutil
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from disagg.checkpoint import digests
from launcher.config.deployment import load_config
from launcher.planning import resolve
from launcher.planning.vllm_planner import VllmPlanner
from launcher.ray.actors import ActorHealth
from launcher.supervisor.actor_group import DeploymentContext
from launcher.supervisor.instances import InstanceService
from launcher.supervisor.reconciler import DesiredState, InstanceSpec
from launcher.supervisor.services import PermanentFailure
from launcher.supervisor.target import Target, pin_revision
from launcher.vllm.command import VllmInvocation
from launcher.vllm.weights import LoadWatcher, VllmFiles
from tests.disagg.checkpoint.test_loading import EMBEDDING, INF, NAN, flip_byte, load
from tests.weight_edits import edit_tensor
from topology.errors import Refused

COMMIT = "a" * 40
ENGINES = ["native", "vllm"]


@pytest.fixture(autouse=True)
def quick_and_without_vllm(monkeypatch):
    monkeypatch.setattr(VllmPlanner, "check_installed", lambda *_: None)
    monkeypatch.setattr(digests, "CLOCK_TICK_SECONDS", 0)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def snapshot(cache):
    return cache / "models--org--tiny/snapshots" / COMMIT


def watch(model, *arguments, env=None):
    return LoadWatcher(VllmFiles.of(VllmInvocation("vllm", ["serve", str(model), *map(str, arguments)], env or {}, 1)))


def finish(watcher):
    with closing(watcher):
        return watcher.finish(lambda: None)


def start_instance(target, folder):
    """Loads the files as the target's engine would, and returns the fingerprint that the router is then told."""
    resolved, plan = target.resolved, target.resolved.plan.instances[0]
    if resolved.engine == "vllm":
        loaded = finish(LoadWatcher(VllmFiles.of(VllmInvocation.of(resolved, plan))))
    else:
        _, loaded = load(folder)
    context = DeploymentContext(DesiredState.at_launch(target), {}, Mock(), Mock())
    instance = InstanceService(context, InstanceSpec(plan, target), lambda: None)
    instance.actors._actors = [SimpleNamespace(health=ActorHealth("ready", loaded=loaded))]
    instance._check_files()
    return instance.info().fingerprint


def launch(folder, **options):
    config = pin_revision(load_config(None, {"model": str(folder), "device": "cpu"} | options))
    target = Target.at_launch(resolve(config, trust_hardware=True))
    return target, start_instance(target, folder)


def apply(target):
    return target.with_options({}, target.resolved.inventory, target.version + 1)


def scale_one_number(folder):
    edit_tensor(folder, EMBEDDING, lambda embedding: embedding[77, 5].mul_(2))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("on_hub", [False, True])
def test_one_changed_number_makes_another_version(folder, tmp_path, monkeypatch, engine, on_hub):
    options = {"engine": engine}
    if on_hub:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        folder = shutil.copytree(folder, snapshot(tmp_path / "cache"))
        options |= {"model": "org/tiny", "revision": COMMIT}
    first, fingerprint = launch(folder, **options)
    for path in folder.iterdir():
        path.touch()
    (folder / "trainer_state.json").write_text("{}")
    assert apply(first).version == 1 and start_instance(first, folder) == fingerprint

    scale_one_number(folder)
    with pytest.raises(PermanentFailure, match=r"changed since version 1 .*\.safetensors"):
        start_instance(first, folder)
    with pytest.raises(Refused, match="disagg apply"):
        first.check_files()
    second = apply(first)
    assert second.version == 2 and [change.name for change in second.changes_from(first)] == ["model files"]
    assert start_instance(second, folder) not in (fingerprint, None)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["weights", "tokenizer.json"])
def test_files_that_change_between_the_plan_and_the_first_start_are_refused(folder, engine, name):
    first, _ = launch(folder, engine=engine)
    scale_one_number(folder)
    planned = apply(first)
    scale_one_number(folder) if name == "weights" else flip_byte(folder / name, 100)
    with pytest.raises(PermanentFailure, match="changed since version 2"):
        start_instance(planned, folder)


@pytest.mark.parametrize(
    ("name", "options", "version"),
    [
        ("model.safetensors.index.json", {}, 2),
        ("encoding/encoding_dsv4.py", {}, 2),
        ("additional_chat_templates/tool_use.jinja", {}, 2),
        ("tokenization_tiny.py", {"trust_remote_code": True}, 2),
        ("preprocessor_config.json", {"engine": "vllm"}, 2),
        ("train.py", {}, 1),
    ],
)
def test_every_file_that_is_read_counts(folder, name, options, version):
    first, _ = launch(folder, **options)
    (folder / name).parent.mkdir(exist_ok=True)
    with (folder / name).open("a") as file:
        file.write("\n")
    assert apply(first).version == version


def test_a_template_that_vllm_is_given_by_its_path_counts(folder, tmp_path):
    (template := tmp_path / "own.jinja").write_text("old")
    first, _ = launch(folder, engine="vllm", vllm_args=["--chat-template", str(template)])
    template.write_text("new")
    assert apply(first).version == 2


@pytest.mark.parametrize("how", ["HF_HOME", "HF_HUB_CACHE", "--download-dir"])
def test_vllms_weights_are_found_wherever_it_downloads_them(folder, tmp_path, how):
    arguments = ["--revision", COMMIT, *([how, tmp_path / "hub"] if how == "--download-dir" else [])]
    env = {"HF_HOME": {how: str(tmp_path)}, "HF_HUB_CACHE": {how: str(tmp_path / "hub")}}.get(how)
    watcher = watch("org/tiny", *arguments, env=env)
    cached = shutil.copytree(folder, snapshot(tmp_path / "hub"), ignore=shutil.ignore_patterns("config.json"))
    first = finish(watcher)
    assert first.weights == finish(watch(folder)).weights != {}
    scale_one_number(cached)
    assert finish(watch("org/tiny", *arguments, env=env)).fingerprint != first.fingerprint


def test_vllms_fingerprint_is_always_known_and_shows_dummy_weights(folder):
    variants = [(folder,), (folder, "--quantization", "fp8"), ("org/unseen", "--revision", COMMIT)]
    variants += [("org/unseen", "--revision", "b" * 40), (folder, "--load-format", "dummy")]
    found = [finish(watch(*each)).fingerprint for each in variants]
    assert len(set(found)) == 5 and [each.startswith("dummy") for each in found] == [False] * 4 + [True]


def test_weights_that_change_while_vllm_starts_are_refused(folder):
    watcher = watch(folder)
    scale_one_number(folder)
    with pytest.raises(Refused, match="changed while it was being read"):
        finish(watcher)


@pytest.mark.parametrize(
    ("dtype", "value", "arguments"),
    [
        *((dtype, value, []) for dtype in (torch.float32, torch.bfloat16, torch.float16) for value in (NAN, INF, -INF)),
        (torch.float8_e4m3fn, NAN, []),
        (torch.float8_e4m3fn, -NAN, []),
        (torch.float8_e5m2, -INF, []),
        (torch.float8_e8m0fnu, NAN, []),
        (torch.bfloat16, -65536.0, ["--dtype", "float16"]),
        (torch.float32, 65520.0, ["--dtype", "float16"]),
    ],
)
def test_one_bad_number_fails_vllms_start(tmp_path, monkeypatch, dtype, value, arguments):
    monkeypatch.setattr(digests, "PIECE_BYTES", 4096)
    largest = 65280.0 if arguments else torch.finfo(dtype).max
    values = torch.tensor([largest, -largest] * 4000)
    others = {"bound": torch.tensor(-INF), "packed": torch.full((9,), -1, dtype=torch.int32)}
    save_file({"state": torch.full((9,), NAN)}, tmp_path / "optimizer.safetensors")
    save_file(others | {"matrix": values.to(dtype)}, tmp_path / "model.safetensors")
    finish(watch(tmp_path, *arguments))

    values[5000] = value
    save_file(others | {"matrix": values.to(dtype)}, tmp_path / "model.safetensors")
    with pytest.raises(Refused, match="matrix holds NaN"):
        finish(watch(tmp_path, *arguments))
