"""One budget of tokens serves results, pictures and tools, in a context of 16,384."""

import json
import re

import pytest
from PIL import Image
from support.backends import ministral
from support.mcp_peers import Mock, configure, offered
from support.runner import posix_only
from support.server import calls, read, shell, text_of, write

CONTEXT = 16_384
LONG = "".join(f"{number} this is one more line of a file that goes on and on\n" for number in range(9000))


@pytest.fixture(autouse=True)
def small_context(deskhand):
    deskhand.env["AGENT_CONTEXT"] = str(CONTEXT)


def least_tokens(request):
    """What Qwen's tokenizer counts at least: one for each digit, and for most Chinese characters."""
    text = text_of(request)
    return len(re.findall(r"\d|[A-Za-z]+", text)) + len(re.findall("[\u4e00-\u9fff]", text)) * 2 // 3


@pytest.mark.parametrize(
    "lines",
    [
        [str(10**8 + 7919 * number) for number in range(1500)],
        [f"第{chr(0x4E00 + n)}行" + "汉字" * 23 for n in range(200)],
    ],
    ids=["numbers", "Chinese"],
)
def test_dense_text_comes_in_pages_that_fit_and_join_up(deskhand, lines):
    deskhand.file("dense", "\n".join(lines))
    pages = []

    def turn_the_page(request):
        if request["messages"][-1]["role"] != "tool":
            return read("dense")
        page, *offset = re.split(r"\n\[.*offset=(\d+).*", request["messages"][-1]["content"])
        pages.append(page)
        return read("dense", offset=int(offset[0])) if offset else "done"

    deskhand.server.reject = turn_the_page
    deskhand.do()
    assert "\n".join(pages).split("\n") == lines and 1 < len(pages) < 6
    assert max(map(least_tokens, deskhand.server.requests)) < CONTEXT


def test_the_reads_of_one_reply_share_the_room_and_each_names_its_next_offset(deskhand):
    deskhand.file("long", LONG)
    results = deskhand.do(calls(*(("read_file", {"path": "long", "offset": 1000 * n + 1}) for n in range(6))))
    for result in results:
        *_, last, notice = result.split("\n")
        assert f"offset={int(last.split()[0]) + 2} " in notice
    assert len(results) == 6 and least_tokens(deskhand.server.requests[-1]) < CONTEXT


def test_pictures_count_against_the_budget(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "4096"
    for shade in range(5):
        Image.new("L", (1280, 720), 50 * shade).save(deskhand.project / f"{shade}.png")
    deskhand.do(*(read(f"{shade}.png") for shade in range(5)))
    assert all(1 <= body.count(b"data:image/") <= 3 for body in deskhand.server.bodies[1:])


@posix_only
def test_compaction_keeps_the_users_words_the_answers_the_files_changed_and_the_commands_run(deskhand):
    deskhand.server.reject = ministral
    deskhand.file("long", LONG)
    options = "1. Cache it\n2. Batch it\n3. Index it\n4. Shard it"
    deskhand.run("How can it be faster?", script=[options])
    work = [write("cache.py", "x = 1\n" * 300), shell("echo $((6*7)) > by_command.txt"), shell("make_believe --fast")]
    reads = [read("long", offset=200 * number + 1) for number in range(40)]
    done = deskhand.run("--yes", "--resume", "last", "Do 1 and 3", script=[*work, *reads, "Done."])
    assert done.returncode == 0 and "compacted" in done.stderr
    for request in deskhand.server.requests[4:]:
        told = json.dumps(request["messages"])
        kept = ["How can it be faster?", json.dumps(options), "Do 1 and 3", "cache.py", "by_command", "make_believe"]
        assert [words for words in kept if words not in told] == []
    assert "x = 1" not in told


@posix_only
def test_compaction_keeps_the_name_of_a_file_that_a_command_changed_in_this_very_turn(deskhand):
    deskhand.file("long", LONG)
    deskhand.file("fix.sh", "echo 1 > by_command.txt")
    deskhand.do(write("ours.py", ""), shell("sh fix.sh"), *(read("long", offset=200 * n + 1) for n in range(40)))
    recap = re.search("Files changed: .*", text_of(deskhand.server.requests[-1]))[0]
    assert "ours.py" in recap and "by_command.txt" in recap


def forge(deskhand):
    """A server with as many and as wordy tools as GitHub's."""
    properties = {f"field_{n}": {"type": "string", "description": "The owner of the repository " * 3} for n in range(9)}
    schema = {"type": "object", "properties": properties}
    tools = [{"name": f"do_{n}", "description": "Does it. " * 20, "inputSchema": schema} for n in range(45)]
    return Mock(deskhand, "forge", pages={"first": {"tools": tools}}).entry


def test_a_server_whose_tools_do_not_fit_is_named_with_its_cost_and_the_way_to_choose(deskhand):
    done = deskhand.run(*configure(deskhand, small=Mock(deskhand).entry, forge=forge(deskhand)), "task")
    assert done.returncode == 1 and re.search(r"forge.* [\d,]{5,} tokens", done.stderr)
    assert '"tools"' in done.stderr and "do_44" in done.stderr and "Shorten" not in done.stderr


def test_an_entrys_tools_chooses_among_them_and_a_wrong_name_is_reported(deskhand):
    entry = forge(deskhand) | {"tools": ["do_1", "do_44", "do_it"]}
    done = deskhand.run(*configure(deskhand, forge=entry), "task", script=[calls(("forge__do_2", {}))])
    assert list(offered(deskhand.server)) == ["forge__do_1", "forge__do_44"]
    assert "do_it" in done.stderr and deskhand.outcomes() == [False]
