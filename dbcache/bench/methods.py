"""A setting is one way to run the pipeline. It is put on for one generation, and leaves no trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dbcache.api import disable_cache, enable_cache
from dbcache.bench.pipelines import Call
from dbcache.bench.results import DBCACHE, UNCACHED, Row, Work, digest
from dbcache.config import DBCacheConfig

Configs = Sequence[DBCacheConfig | Mapping[str, Any]]

QUICK: Configs = ({}, {"speedup": 3})
LADDER: Configs = (
    *(
        rule | {"payback": payback}
        for rule in ({"threshold": 0.08}, {}, {"max_consecutive": 8, "threshold": 0.4})
        for payback in (False, True)
    ),
    *({"speedup": speedup} for speedup in (2, 3, 4)),
)


@dataclass(frozen=True)
class Setting:
    """`install(pipe, the uncached loop, stack)` turns a cache on, and leaves its removal on the stack."""

    method: str
    name: str
    install: Callable[[Any, Work, ExitStack], Any] | None = None
    default_warmup: bool = True
    fewer_steps: float = 1
    config: DBCacheConfig | None = None

    def new_row(self) -> Row:
        row = Row(method=self.method, name=self.name, default_warmup=self.default_warmup)
        if self.config is not None:
            row.python, row.environment = self.config.to_python(), self.config.to_env()
        return row

    @contextmanager
    def applied(self, pipe: Any, call: Call, loop: Work) -> Iterator[tuple[Call, Any]]:
        """The call to make, and the cache's handle if it has one."""
        if self.fewer_steps != 1:
            steps = call.get("num_inference_steps") or len(loop.per_step)
            call = {**call, "num_inference_steps": max(1, round(steps / self.fewer_steps))}
        with ExitStack() as stack:
            yield call, self.install(pipe, loop, stack) if self.install else None


BASELINE = Setting(UNCACHED, "")


def ours(given: DBCacheConfig | Mapping[str, Any]) -> Setting:
    config = DBCacheConfig.model_validate(given)

    def install(pipe: Any, loop: Work, stack: ExitStack) -> Any:
        cache = enable_cache(pipe, config)
        stack.callback(disable_cache, pipe)
        return cache

    words = {name.removeprefix("DBCACHE_").lower(): value for name, value in config.to_env().items()}
    if config.profile is not None:  # named by its contents, since a file can be calibrated again
        words["profile"] = digest(config.profile.model_dump_json().encode())[:6]
    name = " ".join(f"{name}={value}" for name, value in words.items())
    return Setting(DBCACHE, name or "defaults", install, config=config)
