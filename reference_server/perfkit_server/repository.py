"""The models of a repository: which are loaded, and loading and unloading them while serving."""

import asyncio
import copy
import difflib
import functools
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from perfkit_server import config_checks
from perfkit_server.backends.base import ModelSource
from perfkit_server.config import identify, is_ensemble, read_folder
from perfkit_server.errors import LoadError, ServerError, Status
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.loading import Loader
from perfkit_server.log import logger
from perfkit_server.model import Model
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.scheduling.ensemble import steps_of
from perfkit_server.scheduling.job import Deliver, Job
from perfkit_server.threads import in_thread

_UNLOAD_DRAIN_S = 30.0


class Repository:
    """Used on the event loop, except for `call_model` and `is_ready`."""

    def __init__(self, path: Path, loader: Loader) -> None:
        self.path = path
        self._loader = loader
        self._models: dict[str, dict[int, Model]] = {}  # Empty for a model that was unloaded.
        self._unavailable: dict[str, dict[int, str]] = {}  # The reason, by name and version.
        self._loaded_for_ensembles: set[str] = set()
        self._retiring: dict[Model, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    def names_on_disk(self) -> list[str]:
        try:
            folders = [each.name for each in self.path.iterdir() if each.is_dir()]
        except OSError as error:
            raise LoadError(
                f"{self.path}: cannot be read ({error.strerror}). Check --model-repository."
            ) from error
        return sorted(name for name in folders if not name.startswith((".", "__")))

    def models(self) -> list[Model]:
        return [model for name in sorted(self._models) for model in self._models[name].values()]

    def unfinished_models(self) -> list[Model]:
        """Also those that are unloaded but still have requests in flight."""
        return [*self.models(), *self._retiring]

    def versions(self, name: str) -> dict[int, Model]:
        return self._models.get(name, {})

    def find(self, name: str, version: int = -1) -> Model:
        versions = self._models.get(name)
        if versions is None:
            problem = "is not found"
        elif not versions:
            problem = "has no available versions"
        elif model := versions.get(max(versions) if version == -1 else version):
            return model
        else:
            problem = f"version {version} is not found"
        raise ServerError(f"Request for unknown model: '{name}' {problem}", Status.NOT_FOUND)

    def is_ready(self, name: str, version: int = -1) -> bool:
        try:
            config = self.find(name, version).config
        except ServerError:
            return False
        return all(self.is_ready(step.model, step.version) for step in steps_of(config))

    def index(self, ready_only: bool) -> list[dict[str, str]]:
        rows = []
        for name in sorted({*self.names_on_disk(), *self._models}):
            states = {version: {"state": "READY"} for version in self.versions(name)}
            if not ready_only:
                for version, reason in self._unavailable.get(name, {}).items():
                    states.setdefault(version, {"state": "UNAVAILABLE", "reason": reason})
                rows += [] if states else [{"name": name}]
            rows += [{"name": name, "version": str(v), **states[v]} for v in sorted(states)]
        return rows

    def submit(self, request: InferRequest, deliver: Deliver) -> tuple[Job, Callable[[], None]]:
        """For requests from inside the server. Returns the job and a way to cancel it."""
        model = self.find(request.model, request.version)
        job = model.submit(request, deliver)
        return job, functools.partial(model.cancel, job)

    def call_model(self, request: InferRequest) -> Iterator[InferResponse]:
        responses = queue.SimpleQueue[InferResponse]()

        def submit() -> None:
            try:
                self.submit(request, responses.put)
            except ServerError as error:
                responses.put(InferResponse(error=error))

        self._loader.loop.call_soon_threadsafe(submit)
        while not (response := responses.get()).final:
            yield response
        yield response

    async def load_at_start(self, names: Sequence[str]) -> None:
        """Loads the named models, or all. The LoadError has a line for each that failed."""
        on_disk = self.names_on_disk()
        self._refuse_wrong_folder(on_disk)
        failures: dict[str, str] = {}
        configs = {}
        for name in dict.fromkeys(names or on_disk):
            try:
                configs[name] = self._read(name)
            except LoadError as error:
                failures[name] = str(error)

        async def load(name: str) -> None:
            try:
                if not self.versions(name):
                    await self._load(name, configs[name])
            except LoadError as error:
                failures[name] = str(error)

        # Ensembles need their steps, and a warm-up may call other models, so these go last.
        late = [name for name, each in configs.items() if is_ensemble(each) or each.model_warmup]
        await asyncio.gather(*(load(name) for name in configs if name not in late))
        for name in sorted(late, key=lambda name: is_ensemble(configs[name])):
            await load(name)
        self._loaded_for_ensembles -= set(configs)
        if failures:
            raise LoadError("\n".join(f"model '{n}': {failures[n]}" for n in sorted(failures)))

    async def load(self, name: str, config: ModelConfig | None = None) -> None:
        """Loads or reloads a model. If that fails, the one that was loaded keeps serving."""
        async with self._changing:
            try:
                await self._load(name, self._read(name, config))
            except LoadError as error:
                logger.error("failed to load '%s': %s", name, error)
                raise ServerError(f"failed to load '{name}', {error}", Status.INTERNAL) from error
            self._loaded_for_ensembles.discard(name)

    async def unload(self, name: str, with_dependents: bool) -> None:
        async with self._changing:
            self._unload(name, with_dependents)

    async def close(self) -> None:
        models = self.unfinished_models()
        for task in self._retiring.values():
            task.cancel()
        for model in models:
            model.abandon("Server is stopping")
        await asyncio.gather(*(in_thread(model.scheduler.close) for model in models))

    def _refuse_wrong_folder(self, on_disk: list[str]) -> None:
        if (self.path / "config.pbtxt").exists() or (on_disk and all(map(str.isdigit, on_disk))):
            raise LoadError(
                f"{self.path} is one model's folder. Use --model-repository "
                f"{self.path.absolute().parent} --model {self.path.absolute().name}."
            )
        if not on_disk:
            raise LoadError(
                f"{self.path} holds no model. Each is a folder, as in NAME/1/model.onnx."
            )

    def _read(self, name: str, config: ModelConfig | None = None) -> ModelConfig:
        on_disk = self.names_on_disk()
        if name not in on_disk:  # This also keeps out any name that is a path.
            near = difflib.get_close_matches(name[:200], on_disk, n=1)
            hint = f"Did you mean '{near[0]}'?" if near else f"It has: {', '.join(on_disk)}."
            raise LoadError(f"not found in the model repository. {hint}")
        try:
            return read_folder(self.path, name) if config is None else config
        except OSError as error:
            raise LoadError(f"{error.filename}: cannot be read ({error.strerror}).") from error

    async def _load(self, name: str, config: ModelConfig, parents: tuple[str, ...] = ()) -> None:
        fresh: dict[int, Model] = {}
        try:
            versions = identify(config, self.path / name)
            config_checks.refuse_unsupported(config)
            for version in versions:
                logger.info("loading: %s:%d", name, version)
                fresh[version] = await self._load_version(copy.deepcopy(config), version, parents)
        except Exception as error:
            for model in fresh.values():
                self._retire(model)
            if isinstance(error, LoadError):
                raise
            raise LoadError(f"{type(error).__name__}: {error}") from error
        self._replace(name, fresh)
        logger.info("successfully loaded '%s'", name)

    async def _load_version(
        self, config: ModelConfig, version: int, parents: tuple[str, ...]
    ) -> Model:
        source = ModelSource(config, self.path, version, self.call_model, self.is_ready)
        if not is_ensemble(config):
            return await in_thread(self._loader.backend_model, source)
        members = {}
        for step in steps_of(config):
            try:
                await self._load_member(step.model, (*parents, config.name))
                members[step.model, step.version] = self.find(step.model, step.version)
            except (LoadError, ServerError) as error:
                raise LoadError(f"step '{step.model}': {error}") from error
        return self._loader.ensemble(source, members, self.submit)

    async def _load_member(self, name: str, parents: tuple[str, ...]) -> None:
        if name in parents:
            raise LoadError("the ensemble contains itself.")
        if not self.versions(name):
            await self._load(name, self._read(name), parents)
            self._loaded_for_ensembles.add(name)
        for member in self._members(name):
            await self._load_member(member, (*parents, name))

    def _members(self, name: str) -> set[str]:
        return {
            step.model for each in self.versions(name).values() for step in steps_of(each.config)
        }

    def _unload(self, name: str, with_dependents: bool) -> None:
        if not self.versions(name):
            return
        members = self._members(name)
        self._replace(name, {})
        for member in members & self._loaded_for_ensembles if with_dependents else ():
            if not any(member in self._members(other) for other in self._models):
                self._unload(member, with_dependents)

    def _replace(self, name: str, fresh: dict[int, Model]) -> None:
        old, self._models[name] = self.versions(name), fresh
        self._unavailable.setdefault(name, {}).update(dict.fromkeys(old, "unloaded"))
        for model in old.values():
            self._retire(model)

    def _retire(self, model: Model) -> None:
        async def finish_and_close() -> None:
            deadline_s = time.monotonic() + _UNLOAD_DRAIN_S
            while model.jobs and time.monotonic() < deadline_s:
                await asyncio.sleep(0.01)
            model.abandon(f"model '{model.name}' was unloaded")
            await in_thread(model.scheduler.close)
            del self._retiring[model]
            logger.info("successfully unloaded '%s' version %d", model.name, model.version)

        self._retiring[model] = asyncio.create_task(finish_and_close())
