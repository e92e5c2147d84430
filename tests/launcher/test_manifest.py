"""The Dockerfile and the Kubernetes manifest agree with the program that they run."""

import tomllib

import yaml

from disagg.router.http import OPEN_PATHS
from launcher.config.deployment import DeploymentConfig
from launcher.planning import resolve
from launcher.supervisor.record import TEARDOWN_SECONDS
from tests.deployments import ROOT


def test_the_manifest_fits_its_own_config():
    objects = {
        each["kind"]: each for each in yaml.safe_load_all((ROOT / "examples/kubernetes/disagg.yaml").read_text())
    }
    config = DeploymentConfig.from_data(yaml.safe_load(objects["ConfigMap"]["data"]["config.yaml"]), "the ConfigMap")
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]

    _, pre_stop_seconds = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] >= int(pre_stop_seconds) + config.drain_timeout + TEARDOWN_SECONDS
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert container["image"] == f"disagg:{version}" and config.require_api_key
    assert "command" not in container  # it would replace the image's init process
    assert (config.host, config.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["path"] in OPEN_PATHS  # a probe has no API key

    num_gpus = container["resources"]["limits"]["nvidia.com/gpu"]
    plan = resolve(config.model_copy(update={"model": None, "num_gpus": num_gpus}), trust_hardware=True).plan
    assert sum(len(instance.gpus) for instance in plan.instances) == num_gpus


def test_the_image_is_given_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = {pattern.rstrip("*") for pattern in project["tool"]["setuptools"]["packages"]["find"]["include"]}
    copied = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert packages | {project["project"]["readme"]} <= copied
