import pytest

from dbcache import DBCacheConfig
from dbcache.cli import options

PROMPTS = ["a fox, in snow", "一只红色的狐狸", "# <b>not</b> a comment"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    lines = ["", "  a fox,\u00a0in snow\t", " ", *PROMPTS[1:], ""]
    (tmp_path / "prompts.txt").write_bytes(newline.join(lines).encode(encoding))
    assert options.read_prompts(tmp_path / "prompts.txt") == PROMPTS


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("defaults", {}),
        ("speedup=3", {"speedup": 3}),
        ("threshold=0.3,payback=true", {"threshold": 0.3, "payback": True}),
        ("mask=6,2,1/1,3, warmup = 2", {"mask": "6,2,1/1,3", "warmup": 2}),
        ("secondary_warmup=2 Fn_compute_blocks=2", {"secondary": {"warmup": 2}, "fn": 2}),
    ],
)
def test_a_config_is_settings_or_a_file(tmp_path, text, settings):
    assert options.read_config(text) == DBCacheConfig(**settings)
    (tmp_path / "a=b.json").write_text(DBCacheConfig(**settings).model_dump_json())
    assert options.read_config(str(tmp_path / "a=b.json")) == DBCacheConfig(**settings)


def test_pipeline_arguments():
    extra = ["guidance_scale=5.5", "negative_prompt=dull, blurry", "fast=True"]
    assert options.read_arguments(4, "832x480", None, None, extra) == {
        "num_inference_steps": 4,
        "width": 832,
        "height": 480,
        "guidance_scale": 5.5,
        "negative_prompt": "dull, blurry",
        "fast": True,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "treshold=0.2"], "threshold"),
        (["--config", "threshold=-1"], "threshold"),
        (["--config", "nothing.yaml"], "nothing.yaml"),
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--seeds", "1-3"], "whole numbers"),
        (["--arg", "guidance"], "NAME=VALUE"),
        (["--prompts", "blank.txt"], "holds no prompts"),
        (["--image", "blank.txt"], "blank.txt"),
        (["--out", "blank.txt"], "cannot write to the folder"),
        (["--device", "abacus"], "--device abacus"),
        (["--device", "cpu", "--offload", "model"], "--offload"),
        (["--ulysses", "2"], "torchrun"),
        (["."], "no model_index.json"),
        (["./no/such/folder"], "neither a folder nor a pipeline"),
        (["nobody/no-such-model"], "neither a folder nor a pipeline"),
    ],
)
def test_a_wrong_option_is_one_line(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "blank.txt").write_text("\n \n")
    code, out, err = command("bench", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
