"""A rank's weights after its start: new values are checked while it serves, and loaded while it is suspended."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import torch

from disagg.checkpoint.loader import Loader
from disagg.checkpoint.reload import check_values, reload_in_place
from disagg.layers.module import Module
from disagg.models.base import Decoder
from disagg.settings import EngineSettings, ReceivedFile, WeightsPlace
from disagg.worker.loading import InstanceRanks, WeightFiles, WeightSource, load_weights
from disagg.worker.sleep import SleepPool

CPU = torch.device("cpu")


class RankWeights:
    def __init__(
        self,
        model: Decoder,
        settings: EngineSettings,
        folder: Path,
        received: tuple[ReceivedFile, ...],
        device: torch.device,
        ranks: InstanceRanks,
        on_loaded: Callable[[int], None],
    ) -> None:
        """Loads the model."""
        self.pool = SleepPool(device, settings.can_sleep)
        self.folder = folder
        self.loaded = load_weights(model, settings, folder, device, ranks, on_loaded, received, self.pool.empty)
        self._model = model
        self._settings = settings
        self._device = device
        self._ranks = ranks
        self.staged: Future[WeightFiles | None] | None = None

    def stage(self, source: WeightSource, topic: str, is_new: bool = True) -> None:
        """Hashes and checks other weights on a thread. All of the instance's ranks must, with the same new `topic`.

        The result of `staged` is None if only a restart can load them, as when their tokenizer differs.
        Weights that are not new have had their values checked already.
        """
        staged: Future[WeightFiles | None] = Future()
        self.staged = staged

        def check_wanted() -> None:
            if self.staged is not staged:
                raise InterruptedError

        def check(part: Module, loader: Loader) -> None:
            if is_new:
                check_values(part, loader, self._settings.dtype)

        def run() -> None:
            try:
                files = WeightFiles(source, self._settings, self._ranks.with_topic(topic, check_wanted))
                fits = files.read(self._model, CPU, lambda _: check_wanted(), check)
                staged.set_result(files if fits and files.loaded.text == self.loaded.text else None)
            except Exception as error:
                staged.set_exception(error)

        Thread(target=run, name="check weights", daemon=True).start()

    def move(self, place: WeightsPlace) -> None:
        """After "discarded", only `load_staged` brings the values back."""
        if place == "device":
            self.pool.restore()
        else:
            self.pool.release(keep_contents=place == "host")

    def load_staged(self, on_loaded: Callable[[int], None]) -> None:
        """If it raises, the model may hold parts of both checkpoints, and the rank must not serve."""
        files = self.staged.result() if self.staged else None
        assert files, "no weights have been staged"
        self.staged = None
        for part, loader in files.loaders:
            loader.device, loader.on_loaded = self._device, on_loaded
            reload_in_place(part, loader)
        files.check_unchanged()
        self.loaded = files.loaded
        self.folder = files.source.folder
