"""The tasks of tasks.py. Each is judged by a script that runs in its folder afterwards, unseen by the agent."""

from dataclasses import dataclass, field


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
]

# These were written after the tuning had ended.
FRESH = [
    Task(
        "off-by-one",
        "count_to(3) in counting.py should return [1, 2, 3]. Fix it.",
        {"counting.py": "def count_to(last):\n    return list(range(1, last))\n"},
        "from counting import count_to; assert count_to(3) == [1, 2, 3] and count_to(1) == [1]",
    ),
    Task(
        "bump-version",
        "Raise the version in package.json to 2.0.0.",
        {"package.json": '{\n  "name": "lantern",\n  "version": "1.7.4",\n  "private": true\n}\n'},
        "import json; assert json.loads(text('package.json')) == dict(name='lantern', version='2.0.0', private=True)",
    ),
    Task(
        "syntax-error",
        "greet.py has a syntax error. Fix it.",
        {"greet.py": "def greet(name)\n    return f'Good day, {name}'\n"},
        "from greet import greet; assert greet('Ada') == 'Good day, Ada'",
    ),
    Task(
        "move-file",
        "Move notes.txt into a new folder called docs.",
        {"notes.txt": "Water the plants.\n"},
        "import os; assert text('docs/notes.txt').strip() == 'Water the plants.' and not os.path.exists('notes.txt')",
    ),
    Task(
        "remove-debug",
        "Remove the debugging print from price.py.",
        {"price.py": "def gross(net):\n    print('DEBUG', net)\n    return net * 1.25\n"},
        "from price import gross; assert gross(8) == 10 and 'print' not in text('price.py')",
    ),
    Task(
        "empty-input",
        "Make largest() in pick.py return None for an empty list.",
        {"pick.py": "def largest(values):\n    return max(values)\n\n\ndef first(values):\n    return values[0]\n"},
        "from pick import *; assert (largest([]), largest([1, 7, 2]), first([4])) == (None, 7, 4)",
    ),
    Task(
        "count-lines",
        "Count the lines of app.log that contain ERROR, and write the count to count.txt.",
        {"app.log": "".join(f"{'ERROR' if n % 3 == 0 else 'INFO'} job {n}\n" for n in range(20))},
        "assert text('count.txt').strip() == '7'",
    ),
    Task(
        "write-script",
        "Write double.py, which prints twice the whole number given as its command-line argument.",
        {},
        "import subprocess, sys; assert b'42' in subprocess.check_output([sys.executable, 'double.py', '21']).split()",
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
]

GROUPS = {"tuned": TUNED, "fresh": FRESH, "mcp": MCP, "desktop": DESKTOP}
