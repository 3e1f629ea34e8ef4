"""The settings under which a pipeline is measured. Each is applied for one generation, and then removed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dbcache.adapters.models import find_experts, find_stacks
from dbcache.api import disable_cache, enable_cache
from dbcache.bench.pipelines import Call
from dbcache.bench.results import DBCACHE, FEWER_STEPS, UNCACHED, Row, Work, digest
from dbcache.config import DBCacheConfig

Configs = Sequence[DBCacheConfig | Mapping[str, Any]]

QUICK: Configs = ({"threshold": 0.24}, {"speedup": 3})
USUAL_CONFIGS: Configs = (
    *(
        rule | {"payback": payback}
        for rule in ({"threshold": 0.08}, {"threshold": 0.24}, {"max_consecutive": 8, "threshold": 0.4})
        for payback in (False, True)
    ),
    *({"speedup": speedup} for speedup in (2, 3, 4)),
)


def suited(pipe: Any, configs: Configs) -> Configs:
    """Without those of the threshold rule, if the model has no blocks for it."""
    has_blocks = all(map(find_stacks, find_experts(pipe).values()))
    return [each for each in configs if has_blocks or DBCacheConfig.model_validate(each).skips_steps]


@dataclass(frozen=True)
class Generation:
    """One call of a pipeline. `loop` is what it ran uncached, and `cleanup` closes when it ends."""

    pipe: Any
    call: dict[str, Any]
    loop: Work
    cleanup: ExitStack


@dataclass(frozen=True)
class Setting:
    """`install` turns a cache on or changes the call. For dbcache it returns the cache's handle."""

    method: str
    name: str
    install: Callable[[Generation], Any]
    default_warmup: bool = True
    config: DBCacheConfig | None = None

    def new_row(self) -> Row:
        return Row(method=self.method, name=self.name, default_warmup=self.default_warmup)

    @contextmanager
    def applied(self, pipe: Any, call: Call, loop: Work | None = None) -> Iterator[tuple[Call, Any]]:
        """The call to make, and the cache's handle if it has one."""
        with ExitStack() as cleanup:
            generation = Generation(pipe, dict(call), loop or Work(per_step=[], steps={}, passes=0), cleanup)
            yield generation.call, self.install(generation)


BASELINE = Setting(UNCACHED, "", lambda _: None)


def ours(given: DBCacheConfig | Mapping[str, Any]) -> Setting:
    config = DBCacheConfig.model_validate(given)
    if config.audit:  # it would run some calls twice, and return them uncached
        config = config.replace(audit=0)

    def install(generation: Generation) -> Any:
        cache = enable_cache(generation.pipe, config)
        generation.cleanup.callback(disable_cache, generation.pipe)
        return cache

    words = {name.removeprefix("DBCACHE_").lower(): value for name, value in config.to_env().items()}
    if not config.rule:  # in stored results, "defaults" is the threshold rule
        words = {"speedup": str(config.speedup), "min_steps": str(config.min_steps)} | words
    if config.profile is not None:  # named by its contents, since a file can be calibrated again
        words["profile"] = digest(config.profile.model_dump_json().encode())[:6]
    name = " ".join(f"{name}={value}" for name, value in words.items())
    return Setting(DBCACHE, name, install, config=config)


def fewer_steps(factor: float) -> Setting:
    def install(generation: Generation) -> None:
        steps = generation.call.get("num_inference_steps") or len(generation.loop.per_step)
        generation.call["num_inference_steps"] = max(1, round(steps / factor))

    return Setting(FEWER_STEPS, f"steps/{factor:g}", install)
