"""Makes a scripted server answer as Ollama, vLLM, LM Studio or llama-server does."""

import json
import re

from support.server import Raw, error


def body(status, value):
    return Raw(json.dumps(value).encode(), status)


def listing(owner, *entries):
    return {"object": "list", "data": [{"object": "model", "owned_by": owner} | entry for entry in entries]}


class Ollama:
    """One model with its own `parameters`. `models` gains each copy, and `loaded` has each model's context."""

    def __init__(self, server, name="qwen:9b", server_context=4096, **parameters):
        self.server, self.server_context, self.models, self.loaded = server, server_context, {name: parameters}, {}
        server.routes = {
            "/api/version": {"version": "0.24.0"},
            "/v1/models": lambda _: listing("library", *({"id": name} for name in self.models)),
            "/api/show": self.show,
            "/api/create": self.create,
            "/api/generate": self.load,
            "/api/ps": self.running,
        }

    def show(self, request):
        if request["model"] not in self.models:
            return body(404, {"error": f"model '{request['model']}' not found"})
        return {
            "parameters": "\n".join(f"{key:30} {value}" for key, value in self.models[request["model"]].items()),
            "model_info": {"general.architecture": "qwen3", "qwen3.context_length": 262_144},
            "capabilities": ["completion", "tools", "thinking"],
        }

    def create(self, request):
        self.models[request["model"]] = self.models[request["from"]] | request["parameters"]
        return {"status": "success"}

    def load(self, request):
        self.loaded = {request["model"]: self.models[request["model"]].get("num_ctx", self.server_context)}
        return {"model": request["model"], "response": "", "done": True, "done_reason": "load"}

    def running(self, _):
        return {"models": [{"name": name, "model": name, "context_length": size} for name, size in self.loaded.items()]}

    def used(self, index=-1):
        """The settings that the model of a chat request now has."""
        return {"num_ctx": self.server_context} | self.models[self.server.requests[index]["model"]]


def vllm(server, name="base", context=32_768):
    base = {"id": name, "root": name, "parent": None, "max_model_len": context}
    adapter = {"id": "adapter", "root": "/adapters/sql", "parent": name, "max_model_len": None}
    server.routes = {"/v1/models": listing("vllm", base, adapter)}


def lm_studio(server, **loaded):
    """Two models and one for embeddings. `loaded` has the context of each that is in memory."""
    names = ["text-embedding-nomic-embed-text-v1.5", "first", "second"]

    def described(name):
        instances = [{"id": name, "config": {"context_length": loaded[name]}}] if name in loaded else []
        return {"type": "llm", "key": name, "loaded_instances": instances, "max_context_length": 131_072}

    def load(request):
        loaded[request["model"]] = 4096
        return {"type": "llm", "instance_id": request["model"], "load_time_seconds": 1.5, "status": "loaded"}

    server.routes = {
        "/v1/models": listing("organization_owner", *({"id": name} for name in names)),
        "/api/version": {"error": "Unexpected endpoint or method. (GET /api/version)"},
        "/api/v1/models": lambda _: {"models": list(map(described, names))},
        "/api/v1/models/load": load,
    }


def llama_router(server):
    """Two models, of which the second is in memory."""
    models = {"org/first:Q4": ("unloaded", 4096), "second": ("loaded", 8192)}
    entries = [{"id": name, "status": {"value": status, "args": []}} for name, (status, _) in models.items()]
    server.routes = {"/v1/models": listing("llamacpp", *entries)}
    for name, (_, context) in models.items():
        for spelling in (name, name.replace(":", "%3A"), name.replace(":", "%3A").replace("/", "%2F")):
            server.routes[f"/props?model={spelling}"] = {"default_generation_settings": {"n_ctx": context}}


def alternates(roles):
    return all((role == "user") == (index % 2 == 0) for index, role in enumerate(roles))


def gemma(request):
    """Gemma 3's chat template, as vLLM reports it. It knows no tools."""
    if not alternates(message["role"] for message in request["messages"][1:]):
        return error(400, "Conversation roles must alternate user/assistant/user/assistant/...")


def ministral(request):
    """Ministral's chat template, as llama-server reports it. Calls and their results do not count."""
    spoken = [one["role"] for one in request["messages"][1:] if one["role"] != "tool" and not one.get("tool_calls")]
    if not alternates(spoken):
        words = "After the optional system message, conversation roles must alternate user and assistant roles"
        return error(500, f"Jinja Exception: {words} except for tool calls and results.")


def context_found(deskhand, *flags):
    """The model that a run takes and its context, as told to somebody whose task fits none."""
    done = deskhand.run(*flags, "-", input="1" * 300_000)
    told = re.search(r"(?s)model (\S+)\n.*context of ([\d,]*\d)", done.stderr)
    assert told, done.stderr
    return told[1], int(told[2].replace(",", ""))
