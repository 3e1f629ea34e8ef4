import pytest
from PIL import Image

from dbcache import DBCacheConfig
from dbcache.cli import options
from dbcache.cli.columns import check_columns
from dbcache.cli.prompts import read_prompts
from dbcache.cli.shared import SharedOptions, Workload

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
        Workload(SharedOptions(prompts=table, image=table.parent / "in/a.png"))


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nid;text\n1;a fox, red\n2;a hen",
        '\nPrompts\n"a fox, red"\na hen',
        'id,text\n1,"a fox, red"\n2,a hen',
        "prompt\r\na fox, red\r\na hen\r\n",  # as Excel saves one column where the delimiter is a semicolon
        'prompt\n"a fox, red"\nprompt\na hen',
        '"a fox, red",,\na hen,,\n,,\n',
    ],
)
def test_a_table_with_another_header_or_none_gives_its_prompts(table, text):
    table.write_text(text)
    assert [row["prompt"] for row in read_prompts(table)] == ["a fox, red", "a hen"]


def editor(prompt, image=None, mask_image=None, num_inference_steps=4, guidance_scale=1.0, negative_prompt="", fast=0):
    """Stands for a pipeline, of which only the signature is read."""


class Editor:
    __call__ = staticmethod(editor)


@pytest.mark.parametrize(
    "text",
    [
        "prompt,num_inference_steps,guidance_scale,negative_prompt,fast,seed\nfox,30,4.5,3,true,1007\nhen,,,,,",
        "Prompt;Steps;Guidance Scale;negative-prompt;Fast;Seed\nfox;30,0;4,5;3;TRUE;1.007\nhen;;;;;",
        "```csv\nprompt,steps,guidance,negative_prompt,fast,seed\nfox,30,\uff14.5,3,True,1 007\nhen\n```\n",
    ],
)
def test_each_column_is_an_argument_and_an_empty_cell_is_none(table, text):
    table.write_text(text)
    fox = {"prompt": "fox", "num_inference_steps": 30, "guidance_scale": 4.5, "negative_prompt": "3", "fast": True}
    assert check_columns(read_prompts(table), Editor(), table) == [fox | {"seed": 1007}, {"prompt": "hen"}]


@pytest.mark.parametrize(
    "text",
    [
        "prompt,image,mask\nfox,in/a.png|in/b 2.png,in/a.png",
        'prompt,images,mask_image\nfox,"in/a.png; in/b 2.png",in/a.png',
        'prompt,image,mask_image\nfox,"[""in/a.png"", ""in/b 2.png""]",in/a.png',
        "prompt,image_2,image_1,image_3,mask_image\nfox,in/b 2.png,in/a.png,,in/a.png",
    ],
)
def test_a_row_may_have_several_images_and_a_mask(table, text):
    table.write_text(text)
    (row,) = check_columns(read_prompts(table), Editor(), table)
    assert ([image.width for image in row["image"]], row["mask_image"].width) == ([1, 2], 1)


def test_a_column_of_notes_is_named_and_a_misspelled_argument_is_refused(table, caplog):
    table.write_text("id,prompt\n7,a fox")
    assert check_columns(read_prompts(table), Editor(), table) == [{"prompt": "a fox"}]
    assert "are ignored: id" in caplog.text
    for column, advice in {"guidence_scale": "Rename it to guidance_scale", "num_frames": "Rename it, or"}.items():
        table.write_text(f"prompt,{column}\na fox,3")
        pytest.raises(ValueError, check_columns, read_prompts(table), Editor(), table).match(f"{column}.*{advice}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,image\na fox, red,in/a.png", "line 2: a cell has no column"),
        ("title\nprompt,image\na,in/a.png\n,in/a.png", "line 4: fill in the prompt"),
        ("prompt;steps\na;30.000", "line 2: steps is '30.000', but must be a whole number"),
        ("prompt,steps\na,30\nTotal,30", "line 3: .*row of totals"),
        ("prompt;guidance_scale\na;4,500", "line 2: .*decimals or thousands"),
        ("prompt,guidance_scale\na,high", "line 2: guidance_scale is 'high', but must be a number"),
        ("prompt,steps,steps\na,1,2", "line 1: two columns are named steps"),
        ("prompt,generator\na,1", "line 1: .*named seed"),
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
