"""Each form in which a pipeline leaves its pictures is read, and an audited request gives its uncached result."""

import pytest

from dbcache.adapters.pictures import are_pictures
from dbcache.integrations.vllm_omni.pictures import PictureReader
from tests.stacks.vllm_omni import test_minimax_h3, test_own_loops
from tests.stacks.vllm_omni.worker import OFF, start_worker

pytestmark = pytest.mark.stack

AUDIT = {"DBCACHE_AUDIT": "1", "DBCACHE_SPEEDUP": "3"}
SMALL = {"height": 64, "width": 64, "num_inference_steps": 6, "output_type": None}


@pytest.fixture
def pictures(monkeypatch):
    found = []
    read = PictureReader.read
    monkeypatch.setattr(PictureReader, "read", lambda *args: found.append(read(*args)) or found[-1])
    return found


def check(generate, pictures, lines):
    audited = generate(None)
    assert len(pictures) == 2 and all(len(each) == 1 and are_pictures(each) for each in pictures), lines
    assert (pictures[0][0] != pictures[1][0]).any() and "dB" in lines[-1]
    assert audited.equals(generate(OFF))


@pytest.mark.parametrize(
    ("name", "blocks", "frames"),
    [("t2v", "blocks", 5), ("qwen_image", "transformer_blocks", 1), ("ltx2", "transformer_blocks", 9)],
)
def test_pipelines_with_a_scheduler(checkpoint, pictures, lines, name, blocks, frames):
    with start_worker(checkpoint(name), f"transformer.{blocks}", AUDIT) as worker:
        params = SMALL | {"num_frames": frames, "max_sequence_length": 8}
        check(lambda settings: worker.generate({"prompt": "red"}, settings, **params), pictures, lines)


@pytest.mark.parametrize("name", ["bagel", "hidream_o1", "sensenova_u1"])
def test_pipelines_with_their_own_loop(checkpoint, pictures, lines, name):
    with test_own_loops.start_case(checkpoint, name, AUDIT) as worker:
        check(lambda settings: test_own_loops.generate(worker, name, settings, output_type=None), pictures, lines)


def test_minimax_h3_with_its_audio(checkpoint, pictures, lines):
    with test_minimax_h3.start_h3(checkpoint, AUDIT) as worker:
        params = test_minimax_h3.shape() | SMALL
        check(lambda settings: worker.generate({"prompt": "red"}, settings, **params), pictures, lines)
