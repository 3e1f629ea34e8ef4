import pytest
from PIL import Image

from dbcache import DBCacheConfig
from dbcache.cli import options
from dbcache.cli.prompts import read_prompts

PROMPTS = ["a fox, in snow", "一只红色的狐狸", "# <b>not</b> a comment"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    lines = ["", "  a fox,\u00a0in snow\t", " ", *PROMPTS[1:], ""]
    (tmp_path / "prompts.txt").write_bytes(newline.join(lines).encode(encoding))
    assert read_prompts(tmp_path / "prompts.txt") == [{"prompt": prompt} for prompt in PROMPTS]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "in").mkdir()
    for width, name in enumerate(("a.png", "b 2.png"), 1):
        Image.new("L", (width, 1)).save(tmp_path / "in" / name)
    return tmp_path / "prompts.csv"


@pytest.mark.parametrize(
    "text",
    [
        'prompt,image\n"a fox, ""red""",in/a.png\n"a fox, ""red""",in/b 2.png\n"a fox, ""red""",in/a.png',
        'My prompts;;\r\n\r\nImage ;"Prompt";\r\nin\\a.png;a fox, "red";\r\n;;\r\nin/b 2.png;"a fox,\n""red""";\r\n',
        '\tprompt\timage\n\ta fox, "red"\t in/a.png\n\ta fox, "red"\tin/b 2.png\n',
    ],
)
def test_a_table_gives_each_prompt_its_image(table, text):
    table.write_text(text, encoding="utf-8-sig", newline="")
    found = [(each["prompt"], each["image"].width, each["image"].mode) for each in read_prompts(table)]
    assert found == [('a fox, "red"', 1, "RGB"), ('a fox, "red"', 2, "RGB")]
    with pytest.raises(ValueError, match="leave out --image"):
        options.read_prompts(table, table.parent / "in/a.png")


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nid;text\n1;a fox, red\n2;a hen",
        '\nPrompts\n"a fox, red"\na hen',
        'id,text\n1,"a fox, red"\n2,a hen',
        '"a fox, red",,\na hen,,\n,,\n',
    ],
)
def test_a_table_with_another_header_or_none_gives_its_prompts(table, text):
    table.write_text(text)
    assert read_prompts(table) == [{"prompt": "a fox, red"}, {"prompt": "a hen"}]


def test_other_columns_are_ignored_with_a_warning(table, caplog):
    table.write_text("seed,prompt\n7,a fox\n,a hen")
    assert read_prompts(table) == [{"prompt": "a fox"}, {"prompt": "a hen"}]
    assert "ignored: seed" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,image\na fox, red,in/a.png", "line 2: a cell has no column"),
        ("title\nprompt,image\na,in/a.png\nb,", "line 4: fill in the image"),
        ("prompt,image\na,a.png", "line 2: .*a.png does not exist"),
        ("words,image\na,in/a.png", "line 1: the header needs one column named prompt"),
        ("1;a fox\n2;a hen", "line 1, has several cells, and no header"),
        ('"a fox\na hen', "Close the quote"),
        ("1,a fox\n2,a hen", "line 1, has several cells, and no header"),
        ('prompt,image\n"a,in/a.png\nb,in/a.png', "unexpected end of data"),
        ("prompt,image\n", "holds no prompts"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(table, text, message):
    table.write_text(text)
    with pytest.raises(ValueError, match=message):
        read_prompts(table)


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
        (["--lora", "blank.txt"], "give FILE.safetensors"),
        (["--lora", "nothing.safetensors"], "neither a file nor"),
        (["--lora", "nobody/nothing/a.safetensors"], "neither a file nor"),
        (["--lora", "blank.safetensors scale=much"], "scale=NUMBER"),
        (["--lora", "blank.safetensors expert=3"], "expert=1 or 2"),
        (["--lora", "blank.safetensors"], "does not fit"),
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
    (tmp_path / "blank.safetensors").touch()
    code, out, err = command("bench", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
