"""The benchmark never shows a stale number, and never destroys a file."""

import json

import accelerate
import pytest
import torch

from dbcache import Profile, bench, calibrate
from dbcache.bench import store
from dbcache.bench.results import Results
from dbcache.files import whole
from subjects import builders

pytestmark = pytest.mark.usefixtures("no_plots")


def psnr(pipe, call, out, speedup=2):
    results = bench.run(pipe, [call], [{"speedup": speedup}], out=out, repeats=0, quiet=True)
    return results.of("dbcache")[-1].quality.psnr


def offloaded(scale):
    pipe, call = builders.flux(layers=2)
    pipe.transformer.proj_out.weight.data *= scale
    for part in (pipe.transformer, pipe.vae):
        accelerate.cpu_offload(part, torch.device("cpu"))
    return pipe, call


def test_offloaded_weights_are_told_apart_and_known_again(tmp_path):
    assert psnr(*offloaded(1), tmp_path / "a") != psnr(*offloaded(3), tmp_path / "a") == psnr(*offloaded(3), tmp_path)
    assert store.describe_model(offloaded(3)[0]) == store.describe_model(offloaded(3)[0])


@pytest.mark.parametrize("build", [builders.wan_i2v, builders.stable_diffusion])
def test_a_model_is_known_again_until_one_value_or_layer_changes(build):
    pipe, _ = build()
    seen = [store.describe_model(pipe)["weights"]]
    assert store.describe_model(pipe) == store.describe_model(build()[0])
    pipe.vae.decoder.conv_out.weight.data.view(-1)[-1] += 1
    seen.append(store.describe_model(pipe)["weights"])
    pipe.vae.decoder.conv_act = torch.nn.Tanh()
    assert len({*seen, store.describe_model(pipe)["weights"]}) == 3


def test_another_callback_is_measured_again(tmp_path):
    def scaling(factor):
        pipe, call = builders.flux(layers=2)
        return pipe, call | {"callback_on_step_end": lambda *given: {"latents": factor * given[-1]["latents"]}}

    assert psnr(*scaling(1), tmp_path / "a") != psnr(*scaling(0.8), tmp_path / "a") == psnr(*scaling(0.8), tmp_path)


@pytest.mark.parametrize("length", [0, 200])
def test_a_reference_that_was_cut_short_is_made_again(tmp_path, length):
    psnr(*builders.flux(layers=2), tmp_path / "a")
    (reference,) = (tmp_path / "a" / "frames").glob("*.npy")
    reference.write_bytes(reference.read_bytes()[:length])
    assert psnr(*builders.flux(layers=2), tmp_path / "a", 3) == psnr(*builders.flux(layers=2), tmp_path, 3)


def test_an_earlier_versions_results_and_an_unrelated_report_are_kept_whole(tmp_path, monkeypatch):
    (tmp_path / "report.html").write_text("<title>Sales</title>")
    psnr(*builders.flux(layers=2), tmp_path, 3)
    results, report = ((tmp_path / name).read_bytes() for name in ("results.json", "report.html"))
    monkeypatch.setattr(store, "code_digest", lambda: "upgraded")
    psnr(*builders.flux(layers=2), tmp_path)
    assert (tmp_path / "report.1.html").read_text() == "<title>Sales</title>"
    assert ((tmp_path / "results.1.json").read_bytes(), (tmp_path / "report.2.html").read_bytes()) == (results, report)


@pytest.mark.parametrize("version", [1, 2])
def test_resuming_results_that_have_no_detail_keeps_every_figure(tmp_path, version):
    pipe, call = builders.flux(layers=2)
    old = bench.run(pipe, [call], [{"speedup": 2}], out=tmp_path, repeats=1, quiet=True)
    for row in old.rows:
        row.samples[0].detail = None
    stored = old.model_dump(mode="json") | {"version": version}
    for row in stored["rows"]:
        del row["samples"]["0"]["detail"]
        del row["quality"]["detail"]
    path = tmp_path / "results.json"
    path.write_text(json.dumps(stored))

    bench.run(pipe, [call], [{"speedup": 2}, {"speedup": 3}], out=tmp_path, repeats=0, quiet=True)
    resumed = Results.load(path)
    assert json.loads(path.read_text())["version"] == 3
    assert resumed.rows[: len(old.rows)] == old.rows
    assert resumed.of("dbcache")[-1].quality.detail > 0

    redone = bench.run(pipe, [call], [{"speedup": 2}], out=tmp_path, repeats=0, redo=["dbcache", "peers"], quiet=True)
    assert all(row.quality.detail > 0 for row in redone.rows if row.method != "uncached")


def test_a_write_that_fails_midway_leaves_the_old_file_and_nothing_else(tmp_path):
    pipe, call = builders.flux(layers=2)
    (profile := calibrate(pipe, [call], progress=False)).save(path := tmp_path / "profile.json")
    with pytest.raises(OSError, match="full"), whole(path) as file:
        file.write(b"{")
        raise OSError("the disk is full")
    assert Profile.load(path) == profile and list(tmp_path.iterdir()) == [path]
    path.chmod(0o600)
    profile.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
