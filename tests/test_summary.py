"""What a notebook saves of a run that is too large to save whole."""

import pytest
import torch
import transformers

import tracelab
from tracelab.storage.view.documents import SUMMARY_BYTES, packed_summary
from tracelab.storage.view.index import RunIndex


@pytest.fixture(scope="module")
def generation():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "vocab_size": 20}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.arange(2, 6)[None]
    return tracelab.trace(lambda: model.generate(ids, max_new_tokens=6, min_new_tokens=6))


def saved_paths(t, **options):
    documents = []
    packed = packed_summary(RunIndex(t._run), lambda _, each: documents.append(each), **options)
    assert len(packed) <= SUMMARY_BYTES and not documents[-1].complete
    return {t._run.calls[index].module.path for index in documents[-1].calls}


def test_every_module_has_a_call_before_any_has_a_second(generation):
    assert saved_paths(generation) == {call.path for call in generation.calls}


def test_with_less_room_every_block_is_there_and_the_first_is_whole(generation):
    paths = {call.path for call in generation.calls}
    wanted = {path for path in paths if path.count(".") <= 2 or ".block.0." in path}
    assert wanted <= saved_paths(generation, most_nodes=350) < paths
