"""The floor for overhead.py: a streaming shell loop on the openai SDK's `post`, with no gate, log or checks.

python bare_loop.py URL MODEL TASK
"""

import json
import subprocess
import sys

import httpx2
import openai

url, model, task = sys.argv[1:]
client = openai.OpenAI(base_url=url, api_key="none")
schema = {"type": "object", "properties": {"command": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "shell", "parameters": schema}}]
messages = [{"role": "user", "content": task}]
while True:
    body = {"model": model, "messages": messages, "tools": tools, "stream": True}
    response = client.post("/chat/completions", cast_to=httpx2.Response, body=body, stream=True)
    chunks = [json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {")]
    calls = [call for chunk in chunks for choice in chunk["choices"] for call in choice["delta"].get("tool_calls", [])]
    if not calls:
        break
    messages.append({"role": "assistant", "content": "", "tool_calls": calls})
    for call in calls:
        done = subprocess.run(["bash", "-c", json.loads(call["function"]["arguments"])["command"]], capture_output=True)
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": done.stdout.decode()})
