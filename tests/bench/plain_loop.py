"""The baseline for tasks.py: a plain tool loop, with one call a turn and bare JSON taken as a call.

python plain_loop.py URL MODEL TASK
"""

import inspect
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import openai

SYSTEM = "You are a coding agent. Use the tools to do the task in the current folder. When it is done, say so."


def read_file(path):
    """Read a file."""
    return Path(path).read_text()


def write_file(path, content):
    """Create or overwrite a file."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)
    return "Written."


def edit_file(path, old, new):
    """Replace the text old with new in a file."""
    if old not in (text := read_file(path)):
        return "Error: old is not in the file."
    return write_file(path, text.replace(old, new, 1))


def shell(command):
    """Run a shell command."""
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=30)
    return f"{done.stdout}{done.stderr}[exit status {done.returncode}]"


def spec(function):
    names = list(inspect.signature(function).parameters)
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}
    described = {"name": function.__name__, "description": function.__doc__, "parameters": schema}
    return {"type": "function", "function": described}


def first_call(message):
    if message.tool_calls:
        return {"name": message.tool_calls[0].function.name, "arguments": message.tool_calls[0].function.arguments}
    with suppress(ValueError, KeyError):
        found, _ = json.JSONDecoder().raw_decode(message.content, message.content.index("{"))
        return {"name": found["name"], "arguments": json.dumps(found["arguments"])}


def main(url, model, task):
    tools = {function.__name__: function for function in (read_file, write_file, edit_file, shell)}
    client = openai.OpenAI(base_url=url, api_key="none")
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    request = {"model": model, "messages": messages, "tools": list(map(spec, tools.values())), "stop": ["</tool_call>"]}
    while call := first_call(message := client.chat.completions.create(**request).choices[0].message):
        try:
            result = tools[call["name"]](**json.loads(call["arguments"]))
        except Exception as error:
            result = f"Error: {error!r}"
        sent = {"id": f"call{len(messages)}", "type": "function", "function": call}
        messages.append({"role": "assistant", "content": "", "tool_calls": [sent]})
        messages.append({"role": "tool", "tool_call_id": sent["id"], "content": result[:8000]})
    print(message.content)


if __name__ == "__main__":
    main(*sys.argv[1:])
