"""Sources in GBK, Shift-JIS and Windows-1252 are ordinary files, and Unicode is never guessed at."""

import re

from support.server import call, edit, read, text_of, write
from support.terminal import answering

NAMES = {"gbk": "gbk|gb18030", "cp932": "shift.jis|cp932", "cp1252": "1252"}
COMMENTS = [
    ("gbk", "计算订单的总价，包含税费", "总价", "金额"),
    ("gbk", "读取配置文件并返回默认值", "默认值", "结果"),
    ("cp932", "注文の合計を表示する", "合計", "金額"),
    ("cp932", "設定ファイルを読み込む", "設定", "表の"),
    ("cp1252", "Größe für die Übersicht – 5 €", "Größe", "Länge"),
    ("cp1252", "Vérifie que la clé “déjà vue” existe", "clé", "fenêtre"),
]


def source(comment):
    return f"import os\r\n\r\n# {comment}\r\nlimit = 10\r\n"


def test_a_legacy_source_is_read_searched_and_edited_as_text(deskhand):
    script = []
    for number, (encoding, comment, old, new) in enumerate(COMMENTS):
        name = deskhand.file(f"{number}.py", source(comment).encode(encoding)).name
        script += [read(name), call("search", pattern=old), edit(name, old, new), write(name, f"# {new}", append=True)]
    results = deskhand.do(*script)
    for number, (encoding, comment, old, new) in enumerate(COMMENTS):
        text, found, edited, _ = results[4 * number : 4 * number + 4]
        assert f"# {comment}\nlimit = 10" in text and f"{number}.py:3:# {comment}" in found
        assert all(re.search(NAMES[encoding], result, re.IGNORECASE) for result in (text, found, edited))
        expected = source(comment.replace(old, new)) + f"# {new}\r\n"
        assert (deskhand.project / f"{number}.py").read_bytes() == expected.encode(encoding)


def test_replacing_an_ascii_sign_spares_the_characters_that_hold_its_byte(deskhand):
    japanese, chinese = '# 表示するソースの予定\npath = "a\\b"\n', "# 这里是繁体的東西和說明文字\nmask = a | b\n"
    assert b"\\" in "表".encode("cp932") and b"|" in "東".encode("gbk")
    paths = deskhand.file("j.py", japanese.encode("cp932")), deskhand.file("c.py", chinese.encode("gbk"))
    deskhand.do(edit("j.py", "\\", "/", all=True), edit("c.py", "|", "&", all=True))
    assert paths[0].read_bytes() == japanese.replace("\\", "/").encode("cp932")
    assert paths[1].read_bytes() == chinese.replace("|", "&").encode("gbk")


def test_codes_that_do_not_survive_decoding_and_encoding_keep_their_bytes(deskhand):
    twins = b"\x87\x90\xfa\x5c\xfa\x4a"
    assert twins.decode("cp932").encode("cp932") != twins
    stored = (
        ("# 設定ファイルを読み込んで、注文の合計を表示する。\n" * 3 + "# ").encode("cp932") + twins + b"\nlimit = 10\n"
    )
    alone, beside = deskhand.file("alone.py", stored), deskhand.file("beside.py", stored)
    line = twins.decode("cp932")
    deskhand.do(edit("alone.py", "10", "20"), edit("beside.py", f"{line}\nlimit = 10", f"{line}\nlimit = 20"))
    assert alone.read_bytes() == stored.replace(b"10", b"20")
    assert beside.read_bytes() == stored.replace(b"10", b"20")


def test_a_character_that_the_encoding_lacks_is_refused_with_the_cause(deskhand):
    stored = source("Größe für die Übersicht").encode("cp1252")
    path = deskhand.file("a.py", stored)
    results = deskhand.do(edit("a.py", "Größe", "大小"), write("a.py", "# ✓\n", append=True))
    assert all("1252" in result and lacking in result for result, lacking in zip(results, "大✓"))
    assert path.read_bytes() == stored


def test_new_text_in_a_gbk_file_stays_within_gbk(deskhand):
    path = deskhand.file("a.py", ("# coding: gbk\n" + source(COMMENTS[0][1])).encode("gbk"))
    deskhand.do(edit("a.py", "总价", "总价 ✅"))
    assert "\ufffd" not in path.read_bytes().decode("gbk", "replace")


def test_valid_unicode_is_never_guessed_at(deskhand):
    texts = ["# é\n", "# Ã©tÃ© is what mojibake looks like\n", "# 中\n", "x = 1\n" * 60_000 + "# ü\n"]
    stored = [text.encode() for text in texts] + [texts[2].encode("utf-16"), texts[0].encode("utf-8-sig")]
    paths = [deskhand.file(f"{number}.py", data) for number, data in enumerate(stored)]
    results = deskhand.do(*(read(path, offset=60_001 if path.name == "3.py" else 1) for path in paths))
    assert results == [text.splitlines()[-1] for text in [*texts, texts[2], texts[0]]]


def test_a_legacy_character_far_down_a_long_file_is_found(deskhand):
    deskhand.file("a.py", ("x = 1\n" * 60_000 + f"# {COMMENTS[0][1]}\n").encode("gbk"))
    assert COMMENTS[0][1] in deskhand.do(read("a.py", offset=60_001))[0]


def test_one_stray_byte_does_not_turn_a_utf_8_file_into_mojibake_unannounced(deskhand):
    stored = "# naïve café 中文\n".encode() + b"# \xff\nlimit = 10\n"
    path = deskhand.file("a.py", stored)
    text, _ = deskhand.do(read("a.py"), edit("a.py", "10", "20"))
    assert "naïve café 中文" in text or "read as" in text
    assert path.read_bytes() == (stored.replace(b"10", b"20") if deskhand.outcomes()[1] else stored)


def test_the_question_names_the_encoding_and_shows_the_text(deskhand):
    deskhand.file("a.py", source(COMMENTS[2][1]).encode("cp932"))
    _, shown = answering(deskhand, "task", script=[edit("a.py", "合計", "金額")])
    assert "+# 注文の金額を表示する" in shown and re.search(rf"(?i)({NAMES['cp932']}).*Allow\?", shown)


def test_instructions_and_named_files_are_decoded_in_the_same_way(deskhand):
    deskhand.file("AGENTS.md", "请总是用中文回答用户的问题。\n".encode("gbk"))
    deskhand.file("a.py", source(COMMENTS[2][1]).encode("cp932"))
    deskhand.run("Explain a.py")
    (request,) = deskhand.server.requests
    assert "请总是用中文回答用户的问题。" in request["messages"][0]["content"] and COMMENTS[2][1] in text_of(request)
