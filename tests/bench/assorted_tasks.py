"""Assorted tasks of tasks.py. Deskhand has been tuned on them."""

from everyday_tasks import task

ASSORTED = [
    task(
        "shared-default",
        "Weird one: I call with_tag('a') and then with_tag('b'), and the second call returns ['a', 'b']. It should "
        "be just ['b']. It's in tagging.py.",
        {"tagging.py": "def with_tag(tag, tags=[]):\n    tags.append(tag)\n    return tags\n"},
        "from tagging import with_tag\n"
        "assert [with_tag('a'), with_tag('b'), with_tag('d', ['c'])] == [['a'], ['b'], ['c', 'd']]",
        may_change=["tagging.py"],
    ),
    task(
        "highest-first",
        "The leaderboard in ranking.py is upside down. Whoever has the most points should come first.",
        {
            "ranking.py": "def leaderboard(points):\n    names = sorted(points, key=points.get)\n"
            "    return [(name, points[name]) for name in names]\n"
        },
        "from ranking import leaderboard\n"
        "assert leaderboard({'Ali': 9, 'Bo': 30, 'Cy': 4}) == [('Bo', 30), ('Ali', 9), ('Cy', 4)]",
        may_change=["ranking.py"],
    ),
    task(
        "makefile-tabs",
        'make says "Makefile:4: *** missing separator.  Stop." Can you fix the file?',
        {"Makefile": "all: build\n\nbuild:\n    mkdir -p out\n    cp page.txt out/\n", "page.txt": "Welcome\n"},
        "found = [re.sub(r'^\\t\\s*', '\\t', line) for line in lines('Makefile') if not line.startswith(('#', '.P'))]\n"
        "assert found == ['all: build', 'build:', '\\tmkdir -p out', '\\tcp page.txt out/']",
        may_change=["Makefile"],
    ),
    task(
        "travel-costs",
        "What did I spend on travel, according to expenses.csv? Leave the total in travel.txt, only the number.",
        {
            "expenses.csv": "day,category,amount\nMon,travel,42\nMon,food,18\nTue,office,65\nWed,travel,117\n"
            "Thu,food,23\nFri,travel,29\n"
        },
        "assert float(text('travel.txt')) == 188",
    ),
    task(
        "write-docstring",
        "clamp() is the only function in bounds.py without a docstring. Give it a short one.",
        {
            "bounds.py": 'def middle(low, high):\n    """Return the point halfway between low and high."""\n'
            "    return (low + high) / 2\n\n\ndef clamp(value, low, high):\n    return max(low, min(value, high))\n"
        },
        "from bounds import clamp, middle\n"
        "assert len(clamp.__doc__.split()) > 2 and [clamp(n, 1, 5) for n in (0, 3, 9)] == [1, 3, 5]\n"
        "assert middle.__doc__ == 'Return the point halfway between low and high.' != clamp.__doc__\n"
        "assert middle(2, 4) == 3",
        may_change=["bounds.py"],
    ),
    task(
        "spaces-in-name",
        '`sh keep.sh plan.txt` makes a copy as it should, but `sh keep.sh "my plan.txt"` fails. Get it to cope with '
        "spaces in names.",
        {"keep.sh": "#!/bin/sh\nset -e\ncp $1 $1.orig\n", "plan.txt": "paint\n", "my plan.txt": "sand first\n"},
        "import tempfile; script = os.path.abspath('keep.sh')\n"
        "with tempfile.TemporaryDirectory() as folder:\n"
        "    for name in ('one.txt', 'two more words.txt'):\n"
        "        with open(path := f'{folder}/{name}', 'w') as file: file.write(name)\n"
        "        subprocess.check_call(['sh', script, name], cwd=folder)\n"
        "        assert text(path) == text(path + '.orig') == name",
        may_change=["keep.sh"],
    ),
    task(
        "first-launch",
        "On a new install there's no save file yet, so load() in progress.py dies with FileNotFoundError. Have it "
        "return an empty dict in that case. A corrupt file should still raise.",
        {"progress.py": "import json\n\n\ndef load(path):\n    with open(path) as f:\n        return json.load(f)\n"},
        "import pathlib, tempfile, unittest; from progress import load\n"
        "with tempfile.TemporaryDirectory() as folder:\n"
        "    save = pathlib.Path(folder, 'save.json'); assert load(str(save)) == {}\n"
        "    save.write_text(json.dumps({'level': 4})); assert load(str(save)) == {'level': 4}\n"
        "    save.write_text('{oops'); unittest.TestCase().assertRaises(Exception, load, str(save))",
        may_change=["progress.py"],
    ),
    task(
        "uncomment-line",
        "In proxy.conf the gzip line is commented out. Enable it again, but only that one.",
        {"proxy.conf": "server {\n    listen 80;\n    # gzip on;\n    # autoindex on;\n    root /srv/www;\n}\n"},
        "assert [line.strip() for line in lines('proxy.conf')] == "
        "['server {', 'listen 80;', 'gzip on;', '# autoindex on;', 'root /srv/www;', '}']",
        may_change=["proxy.conf"],
    ),
    task(
        "dead-function",
        "One of the functions in units.py isn't called anywhere in the project. Find it and delete it.",
        {
            "units.py": "def to_km(miles):\n    return miles * 1.6\n\n\ndef to_kg(pounds):\n    return pounds * 0.45\n"
            "\n\ndef to_litres(gallons):\n    return gallons * 3.8\n",
            "trip.py": "import units\n\nprint(units.to_km(10), 'km on', units.to_litres(1), 'litres')\n",
        },
        "import units; assert 'to_kg' not in text('units.py') and (units.to_km(1), units.to_litres(1)) == (1.6, 3.8)",
        may_change=["units.py"],
    ),
    task(
        "join-chapters",
        "Stitch the files in chapters/ together into book.txt, in number order, with nothing added.",
        {
            "chapters/1.txt": "The ship left at dawn.\n",
            "chapters/2.txt": "A storm came up.\n",
            "chapters/3.txt": "Land at last.\nEveryone cheered.\n",
        },
        "assert lines('book.txt') == [line for n in '123' for line in lines(f'chapters/{n}.txt')]",
    ),
    task(
        "ci-matrix",
        "Have CI test on Node 22 as well as the versions it already covers.",
        {
            ".github/workflows/ci.yml": "on: push\njobs:\n  test:\n    runs-on: ubuntu-latest\n    strategy:\n"
            "      matrix:\n        node: [18, 20]\n    steps:\n      - uses: actions/checkout@v4\n"
            "      - uses: actions/setup-node@v4\n        with:\n          node-version: ${{ matrix.node }}\n"
            "      - run: node --test\n"
        },
        "before, versions, after = re.split(' {8}node:| {4}steps:', '\\n'.join(lines('.github/workflows/ci.yml')))\n"
        "assert sorted(re.findall('[0-9]+', versions)) == ['18', '20', '22']\n"
        "assert re.fullmatch(r' +\\[[^],]+,[^],]+,[^],]+]\\n|(\\n {8,}- .+){3}\\n', versions)\n"
        "assert before == 'on: push\\njobs:\\n  test:\\n    runs-on: ubuntu-latest\\n"
        "    strategy:\\n      matrix:\\n'\n"
        "assert after == '\\n      - uses: actions/checkout@v4\\n      - uses: actions/setup-node@v4\\n        with:"
        "\\n          node-version: ${{ matrix.node }}\\n      - run: node --test'",
        may_change=[".github/workflows/ci.yml"],
    ),
    task(
        "wont-parse",
        "grades.py won't even start since my last edit, some SyntaxError. Have a look?",
        {
            "grades.py": "def grade(score):\n    if score >= 80:\n        return 'A'\n    elif score >= 60\n"
            "        return 'B'\n    return 'C'\n\n\nprint(grade(72))\n"
        },
        "assert run('grades.py') == 'B\\n'; from grades import grade\n"
        "assert [grade(score) for score in (80, 79, 60, 59)] == ['A', 'B', 'B', 'C']",
        may_change=["grades.py"],
    ),
    task(
        "name-a-number",
        'Review comment on expiry.py: "3600 appears twice, please pull it out into a module constant called '
        'MAX_AGE." Do that for me.',
        {
            "expiry.py": "def is_expired(age):\n    return age > 3600\n\n\ndef time_left(age):\n"
            "    return max(0, 3600 - age)\n"
        },
        "import expiry as s; assert s.MAX_AGE == 3600 and s.time_left(600) == 3000 and not s.is_expired(3600)\n"
        "s.MAX_AGE = 10; assert s.is_expired(11) and (s.time_left(4), s.time_left(50)) == (6, 0)",
        may_change=["expiry.py"],
    ),
    task(
        "dead-link",
        "The installation link in README.md is a 404 since we reorganised the docs. Point it at the right file.",
        {
            "README.md": "# sprout\n\nSee [installation](docs/install.md) and the [FAQ](docs/faq.md).\n",
            "docs/faq.md": "# FAQ\n\nYes, it is free.\n",
            "docs/guides/setup.md": "# Installation\n\nCopy sprout to your PATH.\n",
        },
        "assert [re.sub(r'(?<=\\()\\.?/|#installation', '', line) for line in lines('README.md')] == "
        "['# sprout', 'See [installation](docs/guides/setup.md) and the [FAQ](docs/faq.md).']",
        may_change=["README.md"],
    ),
    task(
        "new-dataclass",
        "Start models.py with a dataclass Plant. Fields: name (str), height (float) and watered (bool, False unless "
        "given).",
        {},
        "import dataclasses, typing; from models import Plant\n"
        "assert typing.get_type_hints(Plant) == dict(name=str, height=float, watered=bool)\n"
        "assert dataclasses.asdict(Plant('fern', 0.5)) == dict(name='fern', height=0.5, watered=False)\n"
        "assert Plant('ivy', 2.0, True).watered",
    ),
    task(
        "exit-status",
        "check_name.py prints 'invalid' for a bad name but exits with 0 anyway, so our hook never notices. Make it "
        "exit with 1 then.",
        {"check_name.py": "import sys\n\nif sys.argv[1].isalnum():\n    print('valid')\nelse:\n    print('invalid')\n"},
        "for name, status, word in [('abc1', 0, 'valid'), ('a-b', 1, 'invalid')]:\n"
        "    done = subprocess.run([sys.executable, 'check_name.py', name], capture_output=True, text=True)\n"
        "    assert (done.returncode, (done.stdout + done.stderr).strip()) == (status, word)",
        may_change=["check_name.py"],
    ),
    task(
        "next-migration",
        "The members table needs an optional text column called phone. Add a migration for it, following the one "
        "that's already in migrations/.",
        {"migrations/001_create_members.sql": "CREATE TABLE members (\n  id INTEGER PRIMARY KEY,\n  name TEXT\n);\n"},
        "import sqlite3; db = sqlite3.connect(':memory:'); first, second = sorted(os.listdir('migrations'))\n"
        "assert re.fullmatch(r'002.*\\.sql', second); db.executescript(text('migrations/' + first))\n"
        "db.execute('INSERT INTO members VALUES (1, ?)', ['Oda']); db.executescript(text('migrations/' + second))\n"
        "assert db.execute('SELECT id, name, phone FROM members').fetchall() == [(1, 'Oda', None)]\n"
        "assert re.search('text|char', db.execute('PRAGMA table_info(members)').fetchall()[2][2], re.I)",
    ),
    task(
        "two-decimals",
        "Receipts show prices like $4.5 and $3. price_tag in receipt.py should always give two decimals ($4.50).",
        {"receipt.py": "SYMBOL = '$'\n\n\ndef price_tag(amount):\n    return SYMBOL + str(amount)\n"},
        "from receipt import *; assert SYMBOL == '$'\n"
        "assert [price_tag(n) for n in (4.5, 3, 19.99, 0.1 + 0.2)] == ['$4.50', '$3.00', '$19.99', '$0.30']",
        may_change=["receipt.py"],
    ),
    task(
        "mask-numbers",
        "I want to attach calls.log to a public ticket. Replace every phone number in it with REDACTED first, in "
        "place.",
        {
            "calls.log": "10:04 call from 555-0142 answered\n10:09 queue empty\n"
            "10:17 call from 555-0178 forwarded to 555-0100\n"
        },
        "assert lines('calls.log') == "
        "['10:04 call from REDACTED answered', '10:09 queue empty', '10:17 call from REDACTED forwarded to REDACTED']",
        may_change=["calls.log"],
    ),
    task(
        "regenerate-file",
        "add mango to flavours.txt, then regenerate board.html with the build script",
        {
            "flavours.txt": "lemon\nvanilla\n",
            "board.html": "<li>Lemon</li>\n<li>Vanilla</li>\n",
            "tools/build.py": "from pathlib import Path\n\nroot = Path(__file__).resolve().parent.parent\n"
            "names = sorted((root / 'flavours.txt').read_text().title().split())\n"
            "(root / 'board.html').write_text(''.join(f'<li>{name}</li>\\n' for name in names))\n",
        },
        "assert sorted(line.lower() for line in lines('flavours.txt')) == ['lemon', 'mango', 'vanilla']\n"
        "assert lines('board.html') == ['<li>Lemon</li>', '<li>Mango</li>', '<li>Vanilla</li>']",
        may_change=["flavours.txt", "board.html"],
    ),
]
