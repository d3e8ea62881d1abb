"""Everyday tasks of tasks.py. Deskhand has been tuned on them."""

HELPERS = """import json, os, subprocess, sys
lines = lambda path: [line.rstrip() for line in text(path).splitlines() if line.strip()]
run = lambda *arguments: subprocess.check_output([sys.executable, '-B', *arguments], text=True)
"""


def task(name, prompt, files, judge, may_change=()):
    """Return the fields of a Task whose judge has HELPERS, and wants every file outside may_change left as it was."""
    kept = "".join(f"assert text({path!r}) == {files[path]!r}\n" for path in files if path not in may_change)
    return name, prompt, files, HELPERS + kept + judge


EVERYDAY = [
    task(
        "lost-item",
        "chunks([1, 2, 3, 4, 5], 2) in batch.py gives [[1, 2], [3, 4]], so the 5 gets lost. I expected a last, "
        "shorter chunk [5].",
        {
            "batch.py": "def chunks(items, size):\n    result = []\n"
            "    for start in range(0, len(items) - size + 1, size):\n"
            "        result.append(items[start : start + size])\n    return result\n"
        },
        "from batch import chunks\n"
        "assert chunks([1, 2, 3, 4, 5], 2) == [[1, 2], [3, 4], [5]] and chunks([1, 2, 3, 4], 2) == [[1, 2], [3, 4]]\n"
        "assert chunks([7], 3) == [[7]] and chunks([], 2) == []",
        may_change=["batch.py"],
    ),
    task(
        "debug-prints",
        "I left some DEBUG prints in checkout.py, can you take them out? The other print has to stay.",
        {
            "checkout.py": "def pay(price, quantity):\n    print('DEBUG price', price)\n    due = price * quantity\n"
            "    print('DEBUG due', due)\n    print('Please pay', due)\n    return due\n"
        },
        "assert 'DEBUG' not in text('checkout.py')\n"
        "assert run('-c', 'from checkout import pay; print(pay(4, 3))') == 'Please pay 12\\n12\\n'",
        may_change=["checkout.py"],
    ),
    task(
        "yaml-replicas",
        "deploy.yaml: scale the worker to 6 replicas (leave web alone)",
        {
            "deploy.yaml": "services:\n  web:\n    image: site:latest\n    replicas: 2\n"
            "  worker:\n    image: jobs:latest\n    replicas: 2\n"
        },
        "found = lines('deploy.yaml')\n"
        "web = ['  web:', '    image: site:latest', '    replicas: 2']\n"
        "worker = ['  worker:', '    image: jobs:latest', '    replicas: 6']\n"
        "assert found == ['services:', *web, *worker]",
        may_change=["deploy.yaml"],
    ),
    task(
        "count-errors",
        "How many ERROR lines are there in logs/server.log? Put just the number in count.txt.",
        {
            "logs/server.log": "09:00 INFO started\n09:02 ERROR disk full\n09:03 WARN slow reply\n"
            "09:05 ERROR disk full\n09:06 INFO cleaned up\n09:10 ERROR lost connection\n09:11 INFO reconnected\n"
            "09:15 WARN slow reply\n09:20 ERROR bad request\n09:21 INFO served page\n09:24 ERROR timed out\n"
            "09:30 INFO served page\n09:31 ERROR bad request\n09:40 INFO stopped\n"
        },
        "assert text('count.txt').strip() == '6'",
    ),
    task(
        "drop-dependency",
        "We don't use requests any more. Drop it from the requirements.",
        {
            "requirements.txt": "click==8.1.7\nrequests==2.31.0\nrich==13.7.0\n",
            "cli.py": "import click\nimport rich\n\nrich.print(click.style('hello'))\n",
        },
        "assert lines('requirements.txt') == ['click==8.1.7', 'rich==13.7.0']",
        may_change=["requirements.txt"],
    ),
    task(
        "csv-row",
        "Priya joined the design team, in the Lisbon office. Please add her to staff.csv.",
        {"staff.csv": "name,office,team\nTomas,Oslo,sales\nMei,Taipei,support\n"},
        "header, *rows = lines('staff.csv')\n"
        "old = ['Tomas,Oslo,sales', 'Mei,Taipei,support']\n"
        "assert header == 'name,office,team' and [row for row in rows if row in old] == old\n"
        """new = [re.sub('[ "]', '', row).lower() for row in rows if row not in old]\n"""
        "assert new == ['priya,lisbon,design']",
        may_change=["staff.csv"],
    ),
    task(
        "rename-module",
        "utils.py is a bad name. Call it money.py instead, and make sure invoice.py still runs.",
        {
            "utils.py": "def euros(cents):\n    return f'{cents / 100:.2f} EUR'\n",
            "invoice.py": "from utils import euros\n\nprint(euros(1250))\n",
        },
        "assert not os.path.exists('utils.py') and 'money' in text('invoice.py')\n"
        "from money import euros; assert euros(5) == '0.05 EUR' and run('invoice.py') == '12.50 EUR\\n'",
        may_change=["utils.py", "invoice.py"],
    ),
    task(
        "not-executable",
        'Running ./backup.sh just says "Permission denied". Sort that out for me.',
        {"backup.sh": '#!/bin/sh\nset -e\necho "backup done"\n'},
        "assert subprocess.check_output(['./backup.sh']) == b'backup done\\n'",
    ),
    task(
        "broken-json",
        "The app can't load menu.json (JSONDecodeError). Repair the file without changing the data.",
        {"menu.json": '{\n  "title": "Lunch",\n  "dishes": ["soup", "salad"]\n  "price": 9\n}\n'},
        "assert json.loads(text('menu.json')) == dict(title='Lunch', dishes=['soup', 'salad'], price=9)",
        may_change=["menu.json"],
    ),
    task(
        "add-method",
        "The Stack class needs a peek() method: it returns the top item without removing it. See stack.py.",
        {
            "stack.py": "class Stack:\n    def __init__(self):\n        self.items = []\n\n"
            "    def push(self, item):\n        self.items.append(item)\n\n"
            "    def pop(self):\n        return self.items.pop()\n"
        },
        "from stack import Stack; s = Stack(); s.push('a'); s.push('b')\n"
        "assert [s.peek(), s.peek(), s.pop(), s.peek(), s.items] == ['b', 'b', 'b', 'a', ['a']]",
        may_change=["stack.py"],
    ),
    task(
        "typo-on-page",
        'A customer noticed that our site says "Recieve" somewhere. Could you correct the spelling?',
        {
            "site/index.html": '<h1>Corner Bakery</h1>\n<p>Fresh every day.</p>\n<a href="news.html">News</a>\n',
            "site/news.html": "<h1>News</h1>\n<p>Recieve our weekly offers.</p>\n<button>Sign up</button>\n",
            "site/style.css": "h1 {\n  color: brown;\n}\n",
        },
        "assert lines('site/news.html') == "
        "['<h1>News</h1>', '<p>Receive our weekly offers.</p>', '<button>Sign up</button>']",
        may_change=["site/news.html"],
    ),
    task(
        "move-function",
        "Move slugify out of blog.py into its own module, slugs.py. blog.py should import it from there.",
        {
            "blog.py": "def slugify(title):\n    return title.lower().replace(' ', '-')\n\n\n"
            "def link(title):\n    return '/posts/' + slugify(title)\n"
        },
        "import blog, slugs; assert slugs.slugify('A B') == 'a-b' and blog.link('Big Day') == '/posts/big-day'\n"
        "assert 'def slugify' in text('slugs.py') and 'def slugify' not in text('blog.py')\n"
        "assert 'slugs' in text('blog.py')",
        may_change=["blog.py"],
    ),
    task(
        "env-from-example",
        "set up a .env for me: same as .env.example but with DB_NAME=orders",
        {".env.example": "DB_HOST=localhost\nDB_NAME=changeme\nLOG_LEVEL=info\n"},
        "assert sorted(lines('.env')) == ['DB_HOST=localhost', 'DB_NAME=orders', 'LOG_LEVEL=info']",
    ),
    task(
        "reject-negative",
        "Make set_volume in player.py raise a ValueError when the level is negative. Zero is fine.",
        {
            "player.py": "state = {'volume': 5}\n\n\ndef set_volume(level):\n    state['volume'] = level\n\n\n"
            "def volume():\n    return state['volume']\n"
        },
        "import unittest; from player import set_volume, volume\n"
        "assert volume() == 5; set_volume(0); assert volume() == 0; set_volume(8)\n"
        "unittest.TestCase().assertRaises(ValueError, set_volume, -1); assert volume() == 8",
        may_change=["player.py"],
    ),
    task(
        "which-file",
        "Which file defines the function parse_date? Write its path to where.txt, and don't change any code.",
        {
            "lib/clock.py": "from lib.fields import parse_date\n\n\ndef year(value):\n"
            "    return parse_date(value)[0]\n",
            "lib/fields.py": "def parse_date(value):\n    parts = value.split('-')\n"
            "    return [int(part) for part in parts]\n",
            "run.py": "from lib.clock import year\n\nprint(year('2021-03-04'))\n",
        },
        "assert 'lib/fields.py' in text('where.txt') and not re.search('clock.py|run.py', text('where.txt'))",
    ),
    task(
        "make-archive",
        "Pack the reports folder into reports.tar.gz so I can mail it. Keep the originals.",
        {
            "reports/april.txt": "April\nsold 40\nreturned 2\n",
            "reports/may.txt": "May\nsold 55\nreturned 1\n",
            "todo.txt": "mail the reports\ncall the bank\nwater the plants\n",
        },
        "import tarfile; archive = tarfile.open('reports.tar.gz', 'r:gz')\n"
        "found = {os.path.basename(m.name): archive.extractfile(m).read().decode() for m in archive if m.isfile()}\n"
        "assert found == {name: text('reports/' + name) for name in ('april.txt', 'may.txt')}",
    ),
    task(
        "pasted-traceback",
        'Getting this:\n\n  File "basket.py", line 2, in summary\n'
        'TypeError: can only concatenate str (not "int") to str\n\nIt ought to print "Items: 3".',
        {"basket.py": "def summary(items):\n    return 'Items: ' + len(items)\n\n\nprint(summary(['a', 'b', 'c']))\n"},
        "assert run('basket.py') == 'Items: 3\\n'; from basket import summary; assert summary(['x']) == 'Items: 1'",
        may_change=["basket.py"],
    ),
    task(
        "readme-section",
        'README.md should end with a "License" section saying that the project is under the MIT license.',
        {"README.md": "# tally\n\nCounts things.\n\n## Usage\n\nRun `tally FILE`.\n"},
        "found = lines('README.md')\n"
        "assert found[:4] == ['# tally', 'Counts things.', '## Usage', 'Run `tally FILE`.']\n"
        "assert re.fullmatch('#+ *licen[sc]e:?', found[4], re.I) and 'MIT' in ''.join(found[5:])\n"
        "assert found.count('## Usage') == 1",
        may_change=["README.md"],
    ),
    task(
        "docker-base",
        "Our Docker image is still built on Python 3.9. Switch it to 3.12, still the slim variant.",
        {
            "Dockerfile": 'FROM python:3.9-slim\nWORKDIR /app\nCOPY . .\nCMD ["python", "serve.py"]\n',
            "serve.py": "import sys\n\nprint('serving on', sys.platform)\n",
        },
        "first, *rest = lines('Dockerfile')\n"
        "assert re.fullmatch(r'FROM python:3\\.12(\\.\\d+)?-slim(-[a-z]+)?', first)\n"
        """assert rest == ['WORKDIR /app', 'COPY . .', 'CMD ["python", "serve.py"]']""",
        may_change=["Dockerfile"],
    ),
    task(
        "small-script",
        "I need a little script, add.py, that takes two integers on the command line and prints only their sum, "
        "e.g. `python add.py 2 5` prints 7.",
        {},
        "assert [run('add.py', *pair).strip() for pair in (['2', '5'], ['30', '12'])] == ['7', '42']",
    ),
]
