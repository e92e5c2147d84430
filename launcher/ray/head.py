"""A script: `head.py FOLDER CPUS GPUS DASHBOARD` runs a one-host Ray, and puts its address in FOLDER/address.json."""

import json
import sys
import time
from pathlib import Path

import ray

OBJECT_STORE_BYTES = 80 << 20  # about Ray's minimum, since no tensor passes through the object store


def serve(folder: Path, cpus: int, gpus: int, dashboard: bool) -> None:
    ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=None if dashboard else False,  # None starts it if its packages are installed
        dashboard_host="127.0.0.1",
        object_store_memory=OBJECT_STORE_BYTES,
        log_to_driver=False,
        _temp_dir=str(folder / "ray"),  # Ray opens its own folders to every user, so they go inside a private one
    )
    draft = folder / "address.draft"
    draft.write_text(json.dumps({"address": ray.get_runtime_context().gcs_address}))
    draft.rename(folder / "address.json")
    while all(node["Alive"] for node in ray.nodes()):
        time.sleep(2)
    sys.exit("Ray's node has died.")


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "True")
