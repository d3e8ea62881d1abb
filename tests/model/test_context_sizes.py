"""The context that each kind of server really has is found, and kept."""

import pytest
from support.backends import Ollama, context_found, llama_router, lm_studio, vllm


@pytest.mark.parametrize(
    ("setting", "context"),
    [({"num_ctx": 65_536}, 65_536), ({"server_context": 65_536}, 65_536), ({"num_ctx": 2048}, 16_384)],
    ids=["the model's", "the server's", "too small"],
)
def test_a_large_context_of_ollamas_is_kept(deskhand, setting, context):
    ollama = Ollama(deskhand.server, **setting)
    deskhand.do()
    assert ollama.used()["num_ctx"] == context and context_found(deskhand) == ("qwen:9b", context)


def test_runs_with_different_contexts_on_one_ollama_model_each_have_their_own(deskhand):
    ollama = Ollama(deskhand.server)
    for context in ("32768", "8192"):
        deskhand.env["AGENT_CONTEXT"] = context
        deskhand.do()
    assert [ollama.used(index)["num_ctx"] for index in (0, 1)] == [32_768, 8192]


@pytest.mark.parametrize(("own", "penalty"), [({}, 1), ({"repeat_penalty": 1.05}, 1.05)])
def test_ollamas_repeat_penalty_is_1_unless_the_model_sets_its_own(deskhand, own, penalty):
    ollama = Ollama(deskhand.server, **own)
    deskhand.do()
    assert ollama.used()["repeat_penalty"] == penalty


def test_lm_studio_gives_a_loaded_model_first_and_each_models_real_context(deskhand):
    lm_studio(deskhand.server, second=8192)
    assert context_found(deskhand) == ("second", 8192)
    assert context_found(deskhand, "--model", "first") == ("first", 4096)


def test_so_does_llama_servers_router(deskhand):
    llama_router(deskhand.server)
    assert context_found(deskhand) == ("second", 8192)
    assert context_found(deskhand, "--model", "org/first:Q4") == ("org/first:Q4", 4096)


def test_a_lora_on_vllm_has_the_context_of_its_base(deskhand):
    vllm(deskhand.server, context=12_000)
    assert context_found(deskhand, "--model", "adapter") == ("adapter", 12_000)
