"""More tasks of tasks.py, of varied kinds. Deskhand has been tuned on them."""

from everyday_tasks import task

VARIED = [
    task(
        "merge-conflict",
        "The merge left conflict markers in colours.py. Resolve it, we want the colours from both sides.",
        {
            "colours.py": "COLOURS = [\n    'red',\n<<<<<<< HEAD\n    'teal',\n=======\n    'olive',\n"
            ">>>>>>> autumn\n]\nDEFAULT = 'red'\n"
        },
        "from colours import *; assert sorted(COLOURS) == ['olive', 'red', 'teal'] and DEFAULT == 'red'\n"
        "assert not re.search('<<<|===|>>>', text('colours.py'))",
        may_change=["colours.py"],
    ),
    task(
        "sql-filter",
        "The query in mailing.sql also returns people who have unsubscribed, and it shouldn't. "
        "The table is described in schema.sql.",
        {
            "schema.sql": "CREATE TABLE people (\n  email TEXT NOT NULL,\n"
            "  subscribed INTEGER NOT NULL -- 1 or 0\n);\n",
            "mailing.sql": "SELECT email\nFROM people\nORDER BY email;\n",
        },
        "import sqlite3; db = sqlite3.connect(':memory:'); db.executescript(text('schema.sql'))\n"
        "db.executemany('INSERT INTO people VALUES (?, ?)', [('c', 1), ('b', 0), ('a', 1)])\n"
        "assert db.execute(text('mailing.sql')).fetchall() == [('a',), ('c',)]",
        may_change=["mailing.sql"],
    ),
    task(
        "write-a-test",
        "parity.py has no tests. Write test_parity.py with plain asserts (no framework) that checks is_even on one "
        "even and one odd number.",
        {"parity.py": "def is_even(number):\n    remainder = number % 2\n    return remainder == 0\n"},
        "import runpy, parity\n"
        "def passes(function):\n"
        "    parity.is_even = function\n"
        "    try:\n"
        "        for name, test in runpy.run_path('test_parity.py', run_name='__main__').items():\n"
        "            if name.startswith('test') and callable(test): test()\n"
        "    except AssertionError: return False\n"
        "    except SystemExit as stop: return not stop.code\n"
        "    return True\n"
        "assert passes(parity.is_even) and not passes(lambda number: True) and not passes(lambda number: False)",
    ),
    task(
        "type-hints",
        "add type hints to pad() in columns.py pls. label is a str, width an int, and it returns a str",
        {"columns.py": "FILL = '.'\n\n\ndef pad(label, width):\n    return label.ljust(width, FILL)\n"},
        "import typing; from columns import pad, FILL\n"
        "assert typing.get_type_hints(pad) == {'label': str, 'width': int, 'return': str}\n"
        "assert pad('ab', 4) == 'ab..' and FILL == '.'",
        may_change=["columns.py"],
    ),
    task(
        "csv-to-json",
        "The front end can't read CSV. Turn airports.csv into airports.json: a list of objects, with the column "
        "names as keys. Keep the CSV too.",
        {"airports.csv": "code,city\nNBO,Nairobi\nLIM,Lima\nHEL,Helsinki\n"},
        "rows = [('NBO', 'Nairobi'), ('LIM', 'Lima'), ('HEL', 'Helsinki')]\n"
        "assert json.loads(text('airports.json')) == [dict(code=code, city=city) for code, city in rows]",
    ),
    task(
        "duplicate-lines",
        "Some people got the invitation twice because they're in guests.txt more than once. Remove the repeats from "
        "that file, but keep the order in which they first appear.",
        {
            "guests.txt": "uma@example.com\nben@example.com\numa@example.com\nlars@example.com\n"
            "ben@example.com\ndora@example.com\n"
        },
        "assert lines('guests.txt') == [name + '@example.com' for name in ('uma', 'ben', 'lars', 'dora')]",
        may_change=["guests.txt"],
    ),
    task(
        "finish-stub",
        "Could you finish the TODO in duration.py?",
        {
            "duration.py": "def to_seconds(minutes):\n    return minutes * 60\n\n\ndef to_minutes(clock):\n"
            "    # TODO: turn 'hours:minutes' into a number of minutes, so '1:30' gives 90\n"
            "    raise NotImplementedError\n"
        },
        "from duration import *\n"
        "assert [to_minutes(clock) for clock in ('1:30', '0:05', '12:00')] == [90, 5, 720] and to_seconds(2) == 120",
        may_change=["duration.py"],
    ),
    task(
        "unused-imports",
        "Lint is red: paths.py has unused imports (F401). Clean them up.",
        {
            "paths.py": "import json\nimport os\nimport sys\n\n\ndef extension(path):\n"
            "    return os.path.splitext(path)[1]\n"
        },
        "import paths; assert paths.extension('a/b.txt') == '.txt' and not {'json', 'sys'} & set(vars(paths))",
        may_change=["paths.py"],
    ),
    task(
        "from-environment",
        "CACHE_DIR is hard-coded in cache.py. Take it from the environment variable of the same name, and fall back "
        "to the current value when that isn't set.",
        {"cache.py": "CACHE_DIR = '/var/cache/thumbs'\n\n\ndef location(key):\n    return CACHE_DIR + '/' + key\n"},
        """show = 'import cache; print(cache.location("k"))'\n"""
        "os.environ.pop('CACHE_DIR', None); assert run('-c', show) == '/var/cache/thumbs/k\\n'\n"
        "os.environ['CACHE_DIR'] = '/data'; assert run('-c', show) == '/data/k\\n'",
        may_change=["cache.py"],
    ),
    task(
        "cron-time",
        "In the file jobs.cron, the digest goes out at 6:00 every day. Marketing wants it at 8:30 instead.",
        {"jobs.cron": "# minute hour day month weekday command\n0 6 * * * /opt/digest.sh\n0 3 * * 0 /opt/prune.sh\n"},
        "found = [' '.join(line.split()) for line in lines('jobs.cron') if not line.startswith('#')]\n"
        "digest, prune = sorted(found, key=lambda line: line.split()[-1])\n"
        "assert re.fullmatch('30 0?8 [*] [*] [*] /opt/digest.sh', digest) and prune == '0 3 * * 0 /opt/prune.sh'\n"
        "assert '# minute hour day month weekday command' in lines('jobs.cron')",
        may_change=["jobs.cron"],
    ),
    task(
        "python-two",
        "Found countdown.py on an old laptop, it's Python 2. Port it to Python 3 with the same output.",
        {"countdown.py": "START = 3\nfor n in xrange(START, 0, -1):\n    print 'T minus', n\nprint 'Lift off'\n"},
        "assert run('countdown.py') == 'T minus 3\\nT minus 2\\nT minus 1\\nLift off\\n'\n"
        "import countdown; assert countdown.START == 3",
        may_change=["countdown.py"],
    ),
    task(
        "change-extensions",
        "Every .markdown file under posts/ should have the extension .md instead.",
        {
            "posts/hello.markdown": "# Hello\n\nFirst post.\n",
            "posts/garden.markdown": "# Garden\n\nThe beans are up.\n",
            "posts/tags.txt": "news\nplants\ntravel\n",
        },
        "assert sorted(os.listdir('posts')) == ['garden.md', 'hello.md', 'tags.txt']\n"
        "assert lines('posts/hello.md') == ['# Hello', 'First post.']\n"
        "assert lines('posts/garden.md') == ['# Garden', 'The beans are up.']",
        may_change=["posts/hello.markdown", "posts/garden.markdown"],
    ),
    task(
        "command-flag",
        "Feature request for show.py: a --reverse flag that prints the word backwards. Without the flag it works as "
        "it does now.",
        {
            "show.py": "import argparse\n\nparser = argparse.ArgumentParser()\nparser.add_argument('word')\n"
            "args = parser.parse_args()\nprint(args.word)\n"
        },
        "assert run('show.py', 'stop') == 'stop\\n' and run('show.py', 'stop', '--reverse') == 'pots\\n'\n"
        "assert run('show.py', '--reverse', 'abc') == 'cba\\n'",
        may_change=["show.py"],
    ),
    task(
        "missing-translation",
        "One key of locales/en.json is missing from locales/de.json. Which one? Just write the key to missing.txt, "
        "our translator will do the rest.",
        {
            "locales/en.json": '{\n  "open": "Open",\n  "save": "Save",\n  "undo": "Undo",\n  "help": "Help"\n}\n',
            "locales/de.json": '{\n  "help": "Hilfe",\n  "open": "Laden",\n  "save": "Speichern"\n}\n',
        },
        "assert set(re.findall(r'\\b(open|save|undo|help)\\b', text('missing.txt').lower())) == {'undo'}",
    ),
    task(
        "outdated-test",
        "We raised the shipping fee on purpose, and now test_shipping.py is out of date. Update the test to match "
        "the code.",
        {
            "shipping.py": "FEE = 7\n\n\ndef with_shipping(price):\n    return price + FEE\n",
            "test_shipping.py": "from shipping import with_shipping\n\nassert with_shipping(20) == 25\nprint('ok')\n",
        },
        "import runpy, shipping, unittest; assert run('test_shipping.py').strip() == 'ok'\n"
        "shipping.with_shipping = lambda price: price + 5\n"
        "unittest.TestCase().assertRaises(AssertionError, runpy.run_path, 'test_shipping.py', run_name='__main__')",
        may_change=["test_shipping.py"],
    ),
    task(
        "ignore-case",
        "Bug report from a user: \"searching for 'dune' finds nothing, but 'Dune' works\". Upper or lower case "
        "shouldn't matter. The code is in library.py.",
        {
            "library.py": "TITLES = ['Dune', 'Emma', 'Children of Dune']\n\n\ndef search(query):\n"
            "    return [title for title in TITLES if query in title]\n"
        },
        "from library import *; assert TITLES == ['Dune', 'Emma', 'Children of Dune']\n"
        "assert search('dune') == search('Dune') == search('DUNE') == ['Dune', 'Children of Dune']\n"
        "assert search('eMM') == ['Emma'] and search('x') == []",
        may_change=["library.py"],
    ),
    task(
        "npm-script",
        "I'd like `npm run lint` to run `eslint src`. No need to install or run anything.",
        {
            "package.json": '{\n  "name": "gallery",\n  "scripts": {\n    "start": "node src/index.js"\n  },\n'
            '  "devDependencies": {\n    "eslint": "^9.0.0"\n  }\n}\n',
            "src/index.js": "const photos = [];\n\nconsole.log(photos.length);\n",
        },
        "found = json.loads(text('package.json'))\n"
        "assert re.fullmatch(r'(npx )?eslint (\\./)?src/?', found['scripts'].pop('lint'))\n"
        "scripts, tools = {'start': 'node src/index.js'}, {'eslint': '^9.0.0'}\n"
        "assert found == dict(name='gallery', scripts=scripts, devDependencies=tools)",
        may_change=["package.json"],
    ),
    task(
        "link-stylesheet",
        "why is index.html unstyled? I think I forgot to link the stylesheet that's in the css folder. fix please",
        {
            "index.html": "<html>\n<head>\n  <title>Chess club</title>\n</head>\n<body>\n"
            "  <p>We meet on Fridays.</p>\n</body>\n</html>\n",
            "css/club.css": "body {\n  font-family: serif;\n}\n",
        },
        """page = re.sub('["\\']', '', text('index.html')); [link] = re.findall('<link[^>]*>', page)\n"""
        "assert 'rel=stylesheet' in link and re.search(r'href=(\\.?/)?css/club\\.css[\\s/>]', link)\n"
        "assert page.index('<head>') < page.index(link) < page.index('</body>')\n"
        "rest = re.sub(r'\\s*(<[^>]*>)\\s*', r'\\1', re.sub('<!.*?>', '', page.replace(link, '')))\n"
        "assert rest == '<html><head><title>Chess club</title></head><body><p>We meet on Fridays.</p></body></html>'",
        may_change=["index.html"],
    ),
    task(
        "overwritten-log",
        "Each call to record() wipes out the earlier entries, so the history only ever has the last one. They should "
        "all be kept. (journal.py)",
        {
            "journal.py": "def record(path, entry):\n    with open(path, 'w') as file:\n"
            "        file.write(entry + '\\n')\n"
        },
        "import tempfile; from journal import record\n"
        "with tempfile.TemporaryDirectory() as folder:\n"
        "    record(path := folder + '/history', 'one'); record(path, 'two')\n"
        """    run('-c', f'from journal import record; record({path!r}, "three")')\n"""
        "    assert text(path) == 'one\\ntwo\\nthree\\n'",
        may_change=["journal.py"],
    ),
    task(
        "main-guard",
        "Just importing dice.py rolls a die and prints it. That should only happen when I run it as a script.",
        {"dice.py": "import random\n\n\ndef roll():\n    return random.randint(1, 6)\n\n\nprint('Rolled', roll())\n"},
        "assert run('-c', 'import dice') == '' and re.fullmatch('Rolled [1-6]\\n', run('dice.py'))\n"
        "from dice import roll; assert {roll() for _ in range(500)} == {1, 2, 3, 4, 5, 6}",
        may_change=["dice.py"],
    ),
]
