"""Reading, searching, editing and writing files."""

import os
import re
import stat
import sys
from pathlib import Path

import pytest
from support.runner import needs, posix_only
from support.server import call, calls

BOM = b"\xef\xbb\xbf"
EDITS = {  # name: (before, old, new, after)
    "crlf": (b"a\r\nb\r\n", "a", "X", b"X\r\nb\r\n"),
    "mixed-endings": (b"a\r\nb\n1%\r2%\n", "a", "X", b"X\r\nb\n1%\r2%\n"),
    "lines-across-crlf": (b"a\r\nb\r\nc\r\n", "a\nb", "a\nnew\nb", b"a\r\nnew\r\nb\r\nc\r\n"),
    "lines-across-mixed": (b"a\r\nb\nc\r\nd\n", "a\nb\nc", "a\nB\nc", b"a\r\nB\nc\r\nd\n"),
    "line-added-to-crlf": (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
    "line-added-before-crlf": (b"a\r\nb\r\n", "\nb", "\nx\nb", b"a\r\nx\r\nb\r\n"),
    "line-deleted-from-crlf": (b"a\r\nb\r\nc\r\n", "b\n", "", b"a\r\nc\r\n"),
    "lines-across-cr": (b"a\rb\rc\r", "a\nb", "a\nnew\nb", b"a\rnew\rb\rc\r"),
    "lines-across-a-stray-cr": (b"a\n1%\r2%\n", "1%\n2%", "1%\n3%\n4%", b"a\n1%\r3%\n4%\n"),
    "latin-1": (b"x=1\n#\xe9\n", "x", "y", b"y=1\n#\xe9\n"),
    "bom": (BOM + b"a\nb\n", "a", "X", BOM + b"X\nb\n"),
    "utf-16-le": ("\ufeffa\r\né\r\n".encode("utf-16-le"), "a", "中", "\ufeff中\r\né\r\n".encode("utf-16-le")),
    "utf-16-be": ("\ufeffa\né\n".encode("utf-16-be"), "é", "e", "\ufeffa\ne\n".encode("utf-16-be")),
    "no-final-newline": (b"a\nb", "a", "X", b"X\nb"),
    "odd-separators": ("a\fb\u2028c\x85d\n".encode(), "d", "X", "a\fb\u2028c\x85X\n".encode()),
    "regex-characters": (b"f(a.*)\n", "(a.*)", r"\1\g<0>", b"f\\1\\g<0>\n"),
    "tabs": (b"if a:\n\tb\n", "\tb", "\tb\n\tc", b"if a:\n\tb\n\tc\n"),
    "comment-in-tab-file": (b"f() {\n\tb;\n}\n", "f() {", "/*\n * f\n */\nf() {", b"/*\n * f\n */\nf() {\n\tb;\n}\n"),
    "first-indent": (b"a\n", "a", "if a:\n    b", b"if a:\n    b\n"),
}


def test_an_edit_changes_what_was_asked_and_no_other_byte(deskhand):
    for name, (before, *_) in EDITS.items():
        deskhand.file(name, before)
    deskhand.do(*(call("edit_file", path=name, old=old, new=new) for name, (_, old, new, _) in EDITS.items()))
    assert {name: (deskhand.project / name).read_bytes() for name in EDITS} == {n: e[3] for n, e in EDITS.items()}
    assert sorted(os.listdir(deskhand.project)) == sorted(EDITS)


@posix_only
@pytest.mark.parametrize("change", [{"old": "a", "new": "b"}, {"content": "b\n"}], ids=["edit", "overwrite"])
def test_bom_line_endings_mode_and_links_stay(deskhand, change):
    script, linked = deskhand.file("script", BOM + b"a\r\n"), deskhand.file("linked", "a\n")
    script.chmod(0o755)
    (link := deskhand.project / "link").symlink_to("script")
    (twin := deskhand.project / "twin").hardlink_to(linked)
    tool = "write_file" if "content" in change else "edit_file"
    deskhand.do(call(tool, path="link", **change), call(tool, path="linked", **change))
    assert link.is_symlink() and script.read_bytes() == BOM + b"b\r\n"
    assert stat.S_IMODE(script.stat().st_mode) == 0o755
    assert twin.samefile(linked) and twin.read_bytes() == b"b\n"


def test_spaces_are_never_mixed_into_a_file_of_tabs(deskhand):
    path = deskhand.file("a.py", before := b"def f():\n\treturn 1\n")
    missed, mixed = deskhand.do(
        call("edit_file", path="a.py", old="    return 1", new="    return 2"),
        call("edit_file", path="a.py", old="return 1", new="x = 2\n    return x"),
    )
    assert path.read_bytes() == before
    assert "\treturn 1" in missed and "\treturn 1" in mixed


def test_text_that_occurs_twice_is_refused_with_both_line_numbers_unless_all_is_set(deskhand):
    once, every = (deskhand.file(name, "one\nsame\nthree\nfour\nsame\n") for name in ("once", "every"))
    refused, _ = deskhand.do(
        call("edit_file", path="once", old="same", new="other"),
        call("edit_file", path="every", old="same", new="other", all=True),
    )
    assert re.search(r"\b2\b.*\b5\b", refused)
    assert (once.read_text().count("same"), every.read_text().count("other")) == (2, 2)


def test_text_that_overlaps_itself_is_not_unique(deskhand):
    path = deskhand.file("a", before := b"x = 0\nx = 0\nx = 0\n")
    (refusal,) = deskhand.do(call("edit_file", path="a", old="x = 0\nx = 0", new="x = 0\ny = 1"))
    assert "`old` is at" in refusal and not deskhand.events("result")[0]["ok"]
    assert path.read_bytes() == before


def test_edits_that_cannot_be_right_are_refused(deskhand):
    plain, latin = deskhand.file("plain", "a\n"), deskhand.file("latin", b"a \xe9\n")
    (deskhand.project / "folder").mkdir()
    deskhand.do(
        call("edit_file", path="plain", old="", new="b"),
        call("edit_file", path="plain", old="a", new="a"),
        call("edit_file", path="absent", old="a", new="b"),
        call("edit_file", path="latin", old="a", new="😀"),
        call("write_file", path="folder", content="b"),
        call("write_file", path="plain/below", content="b"),
    )
    assert [event["ok"] for event in deskhand.events("result")] == [False] * 6
    assert (plain.read_bytes(), latin.read_bytes()) == (b"a\n", b"a \xe9\n")
    assert sorted(os.listdir(deskhand.project)) == ["folder", "latin", "plain"]


def test_writing_back_what_was_read_does_not_destroy_text_in_another_encoding(deskhand):
    path = deskhand.file("a", b"# caf\xe9\nx = 1")

    def write_back(request):
        return call("write_file", path="a", content=request["messages"][-1]["content"].replace("1", "2"))

    deskhand.do(call("read_file", path="a"), write_back)
    assert path.read_bytes().startswith(b"# caf\xe9\n")


def test_write_file_makes_folders_and_writes_exactly(deskhand):
    deskhand.do(
        call("write_file", path="新 folder/b/é.txt", content="中\n😀"), call("write_file", path="e", content="")
    )
    assert (deskhand.project / "新 folder/b/é.txt").read_bytes() == "中\n😀".encode()
    assert (deskhand.project / "e").read_bytes() == b""


def test_a_write_guessed_before_the_read_came_back_is_held(deskhand):
    path = deskhand.file("a", "real\n")
    read, held = deskhand.do(calls(("read_file", {"path": "a"}), ("write_file", {"path": "a", "content": "guess"})))
    assert (read, path.read_text()) == ("real", "real\n") and "Not run" in held


def test_read_file_takes_a_range_and_lists_a_folder(deskhand):
    deskhand.file("src/a", "1\n2\n3\n4\n")
    deskhand.file("src/inner/b", "")
    part, listing = deskhand.do(call("read_file", path="src/a", offset=2, limit=2), call("read_file", path="src"))
    assert (part, listing) == ("2\n3", "a\ninner/")


def test_a_long_file_is_read_in_pages_that_join_up(deskhand):
    deskhand.file("long", "".join(f"line {number}\n" for number in range(1, 200_001)))

    def next_page(request):
        return call("read_file", path="long", offset=re.search(r"offset=(\d+)", request["messages"][-1]["content"])[1])

    first, second, last = deskhand.do(
        call("read_file", path="long"), next_page, call("read_file", path="long", offset=199_999)
    )
    lines = first.splitlines()[:-1] + second.splitlines()[:-1]
    assert lines == [f"line {number}" for number in range(1, len(lines) + 1)]
    assert len(first) < 20_000 and last == "line 199999\nline 200000"


def test_text_reads_the_same_however_it_was_saved(deskhand):
    encodings = ["utf-8", "utf-16-le", "utf-16-be"]
    for encoding in encodings:
        deskhand.file(encoding, "\ufeffé one\r\n中 two\r\n".encode(encoding))
    *texts, found = deskhand.do(*(call("read_file", path=name) for name in encodings), call("search", pattern="two$"))
    assert texts == ["é one\n中 two"] * 3
    assert sorted(found.splitlines()) == [f"{name}:2:中 two" for name in sorted(encodings)]


def test_huge_binary_and_missing_files_get_a_short_answer(deskhand):
    deskhand.file("one-line", b"x" * 30_000_000)
    deskhand.file("binary", bytes(range(256)) * 100)
    deskhand.file("broken.png", b"not a picture")
    huge, binary, broken, missing = deskhand.do(
        *(call("read_file", path=name) for name in ("one-line", "binary", "broken.png", "absent"))
    )
    assert len(huge) < 20_000 and "cut" in huge
    assert "binary" in binary and "25,600" in binary and "damaged" in broken and "not there" in missing


@posix_only
def test_a_fifo_or_a_loop_of_links_hangs_no_tool(deskhand):
    os.mkfifo(deskhand.project / "pipe")
    (deskhand.project / "loop").symlink_to("loop")
    deskhand.file("a", "needle\n")
    *refusals, _, found = deskhand.do(
        call("read_file", path="pipe"),
        call("edit_file", path="pipe", old="a", new="b"),
        call("write_file", path="pipe", content="b"),
        call("read_file", path="loop"),
        call("search", pattern="needle"),
    )
    assert all("regular file" in text for text in refusals)
    assert found == "a:1:needle"


def test_search_gives_the_right_line_numbers_throughout_a_large_file(deskhand):
    wanted = [1, 2, 26_214, 26_215, 26_216, 99_999, 100_000]
    deskhand.file("big", "".join("a needle.\n" if number in wanted else "some hay.\n" for number in range(1, 100_001)))
    (found,) = deskhand.do(call("search", pattern="needle"))
    assert found.splitlines() == [f"big:{number}:a needle." for number in wanted]


def test_search_narrows_by_path_and_glob(deskhand):
    for name in ("a.py", "a.txt", "src/b.py", "src/deep/c.py"):
        deskhand.file(name, "needle\n")
    narrowings = [{"glob": "*.py"}, {"glob": "src/**/*.py"}, {"path": "src/deep"}, {"path": "a.txt"}]
    results = deskhand.do(*(call("search", pattern="needle", **narrowing) for narrowing in narrowings))
    names = [sorted(re.findall(r"(\w\.\w+):1:", result)) for result in results]
    assert names == [["a.py", "b.py", "c.py"], ["b.py", "c.py"], ["c.py"], ["a.txt"]]


def test_search_takes_a_glob_with_braces(deskhand):
    for name in ("a.js", "b.ts", "c.txt"):
        deskhand.file(name, "needle\n")
    (found,) = deskhand.do(call("search", pattern="needle", glob="*.{js,ts}"))
    assert sorted(found.splitlines()) == ["a.js:1:needle", "b.ts:1:needle"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes as a name")
def test_a_name_that_is_not_utf_8_does_not_stop_a_search(deskhand):
    deskhand.file(os.fsdecode(b"caf\xe9"), "hay\n")
    deskhand.file("a", "needle\n")
    assert deskhand.do(call("search", pattern="needle")) == ["a:1:needle"]


def test_search_skips_ignored_secret_and_binary_files(deskhand):
    deskhand.file(".gitignore", "build/\n*.log\n!kept.log\n")
    deskhand.file("sub/.gitignore", "local\n")
    skipped = ["build/a", "a.log", "sub/local", ".git/config", ".env", "sub/.env.production", "id_rsa", "tls.pem"]
    skipped += [
        ".git-credentials",
        "secrets/db",
        "app/SECRETS/db",
        "prod.env/db",
        "tls.key/db",
        "app/.env/lib/a.py",
        ".ssh/config",
    ]
    searched = [".env.example", ".hidden", "kept.log", "local"]
    for name in skipped + searched:
        deskhand.file(name, "needle\n")
    deskhand.file("binary", b"\0needle\n")
    found, named = deskhand.do(call("search", pattern="needle"), call("search", pattern="needle", path="tls.pem"))
    assert sorted(found.splitlines()) == [f"{name}:1:needle" for name in searched]
    assert named == "tls.pem:1:needle"


@posix_only
def test_search_follows_no_link_out_of_the_folder(deskhand, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "private").write_text("needle\n")
    (deskhand.project / "folder").symlink_to(outside)
    (deskhand.project / "file").symlink_to(outside / "private")
    (found,) = deskhand.do(call("search", pattern="needle"))
    assert found.startswith("(nothing)") and "needle" not in found


def test_search_reports_a_bad_pattern_and_cuts_a_flood(deskhand):
    deskhand.file("many", "needle\n" * 100_000)
    deskhand.file("minified", "x" * 100_000 + "rare" + "x" * 100_000)
    _, flood, rare = deskhand.do(*(call("search", pattern=pattern) for pattern in ("(", "needle", "rare")))
    assert not deskhand.events("result")[0]["ok"]
    assert len(flood) < 20_000 and "Narrow" in flood
    assert len(rare) < 1000 and "rare" in rare


def test_search_knows_unicode_never_backtracks_and_explains_what_it_cannot_do(deskhand):
    deskhand.file("a", "a" * 100 + "!\nÉté_中\n")
    patterns = [r"(?i)^ét\w+$", r"^(a|aa)+$", r"a(?=!)"]
    word, explosive, ahead = deskhand.do(*(call("search", pattern=pattern) for pattern in patterns))
    assert word == "a:2:Été_中" and explosive.startswith("(nothing)") and "look-around" in ahead


def test_a_brace_that_counts_nothing_is_searched_for_as_it_is(deskhand):
    deskhand.file("a", 'interface{}\n"name": {\nstyle={{\nÉaa\n')
    patterns = ["interface{}", r'"name": \{', "={{", r"\p{Lu}a{2}"]
    found = deskhand.do(*(call("search", pattern=pattern) for pattern in patterns))
    assert [text[:3] for text in found] == ["a:1", "a:2", "a:3", "a:4"]


def test_search_shows_the_match_wherever_it_is_in_a_long_line(deskhand):
    places = [0, 395, 499, 5000, 10_000]
    deskhand.file("a", "".join("é" * place + "rare" + "é" * (10_000 - place) + "\n" for place in places))
    (found,) = deskhand.do(call("search", pattern="rare"))
    assert ["rare" in line and len(line) < 510 for line in found.splitlines()] == [True] * len(places)


def test_search_anchors_to_lines_whatever_starts_and_ends_them(deskhand):
    texts = {"bom": BOM + b"needle\n", "cr": b"needle\rhay\r", "crlf": b"needle\r\nhay\r\n", "latin": b"needle\n\xe9"}
    for name, text in texts.items():
        deskhand.file(name, text)
    (found,) = deskhand.do(call("search", pattern="^needle$"))
    assert sorted(found.splitlines()) == [f"{name}:1:needle" for name in texts]


@posix_only
def test_a_folder_or_file_that_cannot_be_read_does_not_stop_a_search(deskhand):
    for name in ("a", "locked/b", "private", "z"):
        deskhand.file(name, "needle\n")
    for name in ("locked", "private"):
        (deskhand.project / name).chmod(0)
    if os.geteuid() == 0:  # Root reads everything, unless it gives that up.
        needs("setpriv")
        usual, plain = deskhand.command, ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
        deskhand.command = lambda *arguments: plain + usual(*arguments)
    (found,) = deskhand.do(call("search", pattern="needle"))
    (deskhand.project / "locked").chmod(0o700)
    assert sorted(found.splitlines()) == ["a:1:needle", "z:1:needle"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_changing_a_large_file_takes_three_copies_of_it_and_a_short_preview(deskhand):
    path, peaks = deskhand.file("big", "😀\n".encode() + b"a line of twenty...\n" * 2_000_000 + b"last\n"), []

    def measured(reply):
        def measure(request):
            status = Path(f"/proc/{deskhand.processes[0].pid}/status").read_text()
            return peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024) or reply

        return measure

    script = call("edit_file", path="big", old="last", new="final"), call("write_file", path="big", content="short\n")
    deskhand.start("--yes", "task", script=map(measured, [*script, "done"])).communicate(timeout=120)
    assert path.read_text() == "short\n" and peaks[-1] - peaks[0] < 3.5 * 40_000_000
    edited, written = (event["preview"] for event in deskhand.events("approval"))
    assert edited == "@@ line 1999999\n" + " a line of twenty...\n" * 3 + "-last\n+final"
    assert written.endswith("\n+short") and len(written) < 100
