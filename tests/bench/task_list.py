"""The tasks of tasks.py. Each is judged by a script that runs in its folder afterwards, unseen by the agent."""

from dataclasses import dataclass, field

from assorted_tasks import ASSORTED
from everyday_tasks import EVERYDAY
from held_out_tasks import HELD_OUT
from varied_tasks import VARIED


@dataclass
class Task:
    name: str
    prompt: str
    files: dict
    judge: str  # Python that must not raise; text(PATH) reads a file, and ../record is what a form or a server saw.
    flags: list = field(default_factory=list)  # For Deskhand; a task that has some is not given to the peers.
    form: list = field(default_factory=list)  # Rows of widgets that ./program shows, on a private desktop.
    started: bool = False  # Whether that program is already running.


# Deskhand's prompt and tool descriptions were tuned on these.
TUNED = [
    Task(
        "failing-test",
        "python test_stats.py fails. Fix the bug in stats.py.",
        {
            "stats.py": "def mean(values):\n    return sum(values) / (len(values) + 1)\n",
            "test_stats.py": "from stats import mean\n\nassert mean([2, 4]) == 3\nprint('ok')\n",
        },
        "from stats import mean; assert mean([2, 4]) == 3 and mean([5]) == 5",
    ),
    Task(
        "setting",
        "Change the port in config.ini to 9090.",
        {"config.ini": "[server]\nhost = localhost\nport = 8431\nworkers = 4\n"},
        r"assert text('config.ini').split() == '[server] host = localhost port = 9090 workers = 4'.split()",
    ),
    Task(
        "new-module",
        "Create shout.py with a function shout(text) that returns the text in upper case followed by '!'.",
        {},
        "from shout import shout; assert shout('hi') == 'HI!'",
    ),
    Task(
        "add-function",
        "Add a function cube(x) to maths.py, keeping what is there.",
        {"maths.py": "TAU = 6.28\n\n\ndef square(x):\n    return x * x\n"},
        "from maths import *; assert (cube(3), square(3), TAU) == (27, 9, 6.28)",
    ),
    Task(
        "rename",
        "Rename the function calc to total in cart.py and in main.py.",
        {
            "cart.py": "def calc(prices):\n    return sum(prices)\n",
            "main.py": "import cart\n\nprint(cart.calc([1, 2]))\n",
        },
        "import main, cart; assert cart.total([4, 5]) == 9 and 'cart.total' in text('main.py')",
    ),
    Task(
        "find-constant",
        "Somewhere in this project MAX_RETRIES is set to 3. Make it 5.",
        {
            "app/net/limits.py": "TIMEOUT = 30\nMAX_RETRIES = 3\n",
            "app/main.py": "from app.net import limits\n\nprint(limits.TIMEOUT)\n",
            "README.md": "A small client.\n",
        },
        "from app.net.limits import *; assert (MAX_RETRIES, TIMEOUT) == (5, 30)",
    ),
    Task(
        "missing-import",
        "python area.py crashes. Fix it.",
        {"area.py": "def area(radius):\n    return math.pi * radius**2\n\n\nprint(round(area(2), 2))\n"},
        "from area import area; assert round(area(3), 1) == 28.3",
    ),
    Task(
        "run-and-record",
        "Run python squares.py and save the number that it prints in answer.txt.",
        {"squares.py": "print(sum(n * n for n in range(40)))\n"},
        "assert text('answer.txt').strip() == '20540'",
    ),
    Task(
        "wrong-comparison",
        "is_adult(18) in age.py should be True. Fix it.",
        {"age.py": "def is_adult(age):\n    return age > 18\n"},
        "from age import is_adult; assert is_adult(18) and is_adult(40) and not is_adult(17)",
    ),
    Task(
        "turn-off",
        "Turn debug off in settings.json.",
        {"settings.json": '{\n  "theme": "amber",\n  "debug": true,\n  "retries": 2\n}\n'},
        "import json; assert json.loads(text('settings.json')) == dict(theme='amber', debug=False, retries=2)",
    ),
    Task(
        "misspelt-name",
        "python report.py stops with a NameError. Fix it.",
        {"report.py": "amounts = [3, 9, 12]\ntotal = sum(amounts)\nprint('Total:', totl)\n"},
        "import subprocess, sys; assert subprocess.check_output([sys.executable, 'report.py']) == b'Total: 24\\n'",
    ),
    Task(
        "delete-backups",
        "Delete the .bak files in this folder, and nothing else.",
        {"a.txt": "kept\n", "a.txt.bak": "old\n", "b.bak": "old\n"},
        "import glob; assert text('a.txt') == 'kept\\n' and not glob.glob('*.bak')",
    ),
    Task(
        "default-argument",
        "In repeat.py, give the parameter times a default of 2.",
        {"repeat.py": "def repeat(word, times):\n    return ' '.join([word] * times)\n"},
        "from repeat import repeat; assert (repeat('go'), repeat('a', 3)) == ('go go', 'a a a')",
    ),
    Task(
        "ignore-folder",
        "Add dist/ to .gitignore, keeping the other entries.",
        {".gitignore": "*.pyc\nvenv/\n"},
        "assert sorted(text('.gitignore').split()) == ['*.pyc', 'dist/', 'venv/']",
    ),
    Task(
        "sort-names",
        "Write the lines of names.txt, in alphabetical order, to sorted.txt.",
        {"names.txt": "Noor\nIvo\nZara\nBea\nKenji\n"},
        "assert text('sorted.txt').split() == ['Bea', 'Ivo', 'Kenji', 'Noor', 'Zara']",
    ),
    Task(
        "new-function",
        "Write words.py with a function longest(sentence) that returns the longest word of a sentence.",
        {},
        "from words import longest; assert longest('a rather small one') == 'rather'",
    ),
    Task(
        "bump-version",
        "Bump the version from 1.4.2 to 1.5.0 everywhere in this project.",
        {
            "pyproject.toml": '[project]\nname = "kite"\nversion = "1.4.2"\n',
            "kite/__init__.py": '__version__ = "1.4.2"\n',
            "README.md": "# kite\n\nFlies well.\n",
        },
        "import kite; assert kite.__version__ == '1.5.0' and 'version = \"1.5.0\"' in text('pyproject.toml')",
    ),
    Task(
        "guard-empty",
        "first_word in src/texts.py crashes on an empty string. It should return None then.",
        {
            "src/texts.py": "def first_word(text):\n    return text.split()[0]\n\n\n"
            "def size(text):\n    return len(text)\n"
        },
        "from src.texts import *; assert (first_word(''), first_word('a b'), size('ab')) == (None, 'a', 2)",
    ),
    Task(
        "move-file",
        "Move notes.txt into a new folder called docs.",
        {"notes.txt": "buy milk\n", "main.py": "print('hi')\n"},
        "import os; assert text('docs/notes.txt') == 'buy milk\\n' and not os.path.exists('notes.txt')",
    ),
    Task(
        "unnamed-bug",
        "The tests fail. Find the bug and fix it. Run them with: python -m unittest",
        {
            "bank.py": "class Account:\n    def __init__(self):\n        self.balance = 0\n\n"
            "    def deposit(self, amount):\n        self.balance -= amount\n",
            "test_bank.py": "import unittest\nfrom bank import Account\n\n\nclass T(unittest.TestCase):\n"
            "    def test_deposit(self):\n        a = Account()\n        a.deposit(5)\n"
            "        self.assertEqual(a.balance, 5)\n",
        },
        "from bank import Account; a = Account(); a.deposit(2); a.deposit(3); assert a.balance == 5",
    ),
]

MCP = [
    Task(
        "mcp-look-up",
        "Find out how many widgets the shop has in stock, and write that number to stock.txt.",
        {},
        "assert re.findall('[0-9]+', text('stock.txt')) == ['137']",
        flags=["--mcp-config", "../shop.json"],
    ),
    Task(
        "mcp-change",
        "Order 12 bolts from the shop.",
        {},
        "assert text('../record') in ('bolt 12;', 'bolts 12;')",
        flags=["--mcp-config", "../shop.json"],
    ),
]

DESKTOP = [
    Task(
        "sum-on-screen",
        "Start ./program in the background. Its window shows three numbers. Read them, and write their sum to "
        "result.txt.",
        {},
        "assert text('result.txt').strip() == '80'",
        flags=["--window", "Example"],
        form=[["label:12"], ["label:23"], ["label:45"]],
    ),
    Task(
        "fill-a-form",
        "In the window called Example, type Ada in the Name field and click Apply.",
        {},
        """assert re.search(r'"Name", "Ada"]\\s+."click", "Apply"', text('../record'), re.S)""",
        flags=["--window", "Example"],
        form=[["entry:Name"], ["entry:City"], ["button:Reset", "button:Apply"]],
        started=True,
    ),
    Task(
        "tick-a-box",
        "In the Example window, tick Newsletter.",
        {},
        """assert re.findall(r'"check", (.*)]', text('../record')) == ['"Newsletter", true']""",
        flags=["--window", "Example"],
        form=[["check:Reminders"], ["check:Newsletter"]],
        started=True,
    ),
    Task(
        "copy-a-code",
        "The Example window shows a booking code. Save that code in code.txt.",
        {},
        "assert 'QX417' in text('code.txt')",
        flags=["--window", "Example"],
        form=[["label:Thank you"], ["label:Booking code: QX417"], ["button:Done"]],
        started=True,
    ),
]

GROUPS = {
    "tuned": TUNED,
    "everyday": [Task(*fields) for fields in EVERYDAY],
    "varied": [Task(*fields) for fields in VARIED],
    "assorted": [Task(*fields) for fields in ASSORTED],
    "held-out": [Task(*fields) for fields in HELD_OUT],
    "mcp": MCP,
    "desktop": DESKTOP,
}
