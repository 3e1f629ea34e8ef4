from pathlib import Path

import pytest

from dbcache.cli.prompts import read_prompts
from dbcache.config import DBCacheConfig
from dbcache.config.profile import Profile
from dbcache.files import read_text

SAMPLES = Path(__file__).parent / "samples"
STORED = DBCacheConfig(
    fn=2,
    threshold=0.12,
    max_consecutive=None,
    mask="6,2,2,1/1,3,3",
    forecast="taylor",
    secondary={"warmup": 2, "max_consecutive": 20},
)
LONG_ALIASES = f"a: &a {'x' * 19_000}\n? [{'*a, ' * 11_000}]\n: 1"
ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return DBCacheConfig.from_file(tmp_path / name)

    return load


@pytest.mark.parametrize("suffix", ["json", "toml", "yaml", "env"])
def test_stored_samples_open_however_they_were_saved(suffix, load):
    sample = SAMPLES / f"settings.{suffix}"
    assert DBCacheConfig.from_file(str(sample)) == STORED
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        windows = sample.read_text().replace("\n", "\r\n").encode(encoding)
        assert load(f"Cache.{suffix.upper()}.txt", windows) == STORED


def test_cache_dits_file_means_what_it_means_there():
    cache_dit = pytest.importorskip("cache_dit")
    theirs, calibrator = cache_dit.load_cache_config(str(SAMPLES / "cache_dit.yaml"))
    expected = DBCacheConfig.model_validate(theirs).replace(
        mask="fast", forecast="taylor", taylor_order=calibrator.taylorseer_order
    )
    config = DBCacheConfig.from_file(SAMPLES / "cache_dit.yaml")
    assert config == expected
    assert (config.fn, config.threshold, config.warmup, config.max_consecutive) == (8, 0.08, 8, None)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("trt.yml", "cache_config:\n  cache_backend: cache_dit\n  Bn_compute_blocks: 2", {"bn": 2}),
        (
            "omni.json",
            '{"cache_backend": "cache_dit", "cache_config": {"max_warmup_steps": 6}}',
            {"warmup": 6},
        ),
        ("a.yaml", "cache_config:\n  speedup: 3", {"speedup": 3}),
        (
            "a.yaml",
            "mask: 0110\nthreshold: 1e-1\npayback: on",
            {"mask": "0110", "threshold": 0.1, "payback": 1},
        ),
        ("a.yaml", "steps_computation_mask: [1, 0]\ndmd_ridge: 1e-8\nenable_dmd: no", {"mask": "10"}),
        (
            "a.yaml",
            "fn: &n 2\nsecondary:\n  <<: {bn: 1}\n  warmup: *n",
            {"fn": 2, "secondary": {"bn": 1, "warmup": 2}},
        ),
        (".env.local", "DBCACHE_FN=2\ndbcache_fn = 3\nDBCACHE_BN=", {"fn": 3}),
        ("a.yaml", "secondary:\n\xa0\xa0fn:\xa02", {"secondary": {"fn": 2}}),
        ("a.json", "{}", {}),
    ],
)
def test_files_that_people_have(name, text, expected, load):
    assert load(name, text) == DBCacheConfig(**expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.toml", 'speedup = 3\nprofile = "{}"'), (".env", "DBCACHE_SPEEDUP=3\nDBCACHE_PROFILE={}")],
)
def test_a_profile_is_found_beside_the_file(name, text, load, profile_path):
    assert load(name, text.format(profile_path.name)).profile == Profile.load(profile_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"fn": 1, "fn": 2}', "fn is given twice"),
        ("a.yaml", "secondary:\n  fn: 1\n  fn: 2", "fn is given twice"),
        ("a.toml", "fn = 1\nfn = 2\n", "line 2"),
        ("a.json", '{"fn": 1', "line 1"),
        ("a.json", "[1]", "must be a dictionary"),
        ("a.json", '{"threshold": NaN}', "threshold in .* is nan"),
        ("a.yaml", "fn: 1\n---\nfn: 2", "single document"),
        ("a.yaml", "# nothing yet", "holds no settings"),
        ("a.yaml", "a: &a [*a]", "nested too deeply"),
        ("a.yaml", "cache_config:\n  fn: 1\nparallelism_config:\n  ulysses_size: 4", "parallelism_config"),
        pytest.param("a.yaml", ALIAS_BOMB, "aliases expand", id="aliases"),
        pytest.param("a.yaml", LONG_ALIASES, "aliases expand", id="aliases of a long scalar"),
        pytest.param("a.json", "[" * 60_000, "nested too deeply", id="deep"),
        pytest.param("a.toml", "#" * 65_537, "limit of 65,536 bytes", id="large"),
        ("a.env", "PORT=80", "holds no settings"),
        ("a.env", "DBCACHE_FN: 2", "is not NAME=value"),
        ("a.env", "DBCACHE_CONFIG=a.env", "cannot name another"),
        ("a.ini", "fn=1", "no known format"),
        ("a.yaml", b"\x89PNG\r\n", "save it as UTF-8"),
    ],
)
def test_errors_name_the_file(name, content, message, load):
    with pytest.raises(ValueError, match=message) as error:
        load(name, content)
    assert name in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_keeps_its_characters(encoding, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("一只猫\r\ncafé\rend\n".encode(encoding))
    assert read_text(tmp_path / "prompts.txt", 100) == "一只猫\ncafé\nend\n"


@pytest.mark.parametrize("appended", ["utf-16-le", "utf-16"])
def test_prompts_that_powershell_has_appended_to_are_refused(appended, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(b"a fox\n" + "an owl\r\n".encode(appended))
    pytest.raises(ValueError, read_prompts, tmp_path / "prompts.txt").match(r"prompts\.txt.*save it as UTF-8")
