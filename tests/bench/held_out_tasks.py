"""The held-out tasks of tasks.py, written after tuning had stopped by a model that had not seen Deskhand's code.

Do not tune on them: their score means something only while nothing has been changed to suit them.
"""

from everyday_tasks import task

HELD_OUT = [
    task(
        "forgotten-return",
        "initials('Grace Hopper') gives me None?? Should be 'GH'. The function is in badge.py.",
        {"badge.py": "def initials(name):\n    letters = [part[0] for part in name.split()]\n    ''.join(letters)\n"},
        "from badge import initials\n"
        "assert [initials(name) for name in ('Grace Hopper', 'Mary Ann Evans', 'Cher')] == ['GH', 'MAE', 'C']",
        may_change=["badge.py"],
    ),
    task(
        "unseen-key",
        "count_votes in poll.py throws a KeyError on the very first vote. It's meant to return how many votes each "
        "option got.",
        {
            "poll.py": "def count_votes(votes):\n    counts = {}\n    for vote in votes:\n        counts[vote] += 1\n"
            "    return counts\n"
        },
        "from poll import count_votes\n"
        "assert count_votes(['tea', 'juice', 'tea']) == {'tea': 2, 'juice': 1} and count_votes([]) == {}",
        may_change=["poll.py"],
    ),
    task(
        "accept-webp",
        "Our upload check turns away .webp pictures. Please allow those too.",
        {
            "shop/uploads.py": "ALLOWED = ('.jpg', '.png')\n\n\ndef is_allowed(filename):\n"
            "    return filename.lower().endswith(ALLOWED)\n",
            "shop/pages.py": "def home():\n    return 'Welcome'\n",
        },
        "from shop.uploads import is_allowed\n"
        "assert all(map(is_allowed, ['a.webp', 'b.jpg', 'C.PNG'])) and not any(map(is_allowed, ['d.exe', 'e.gif']))",
        may_change=["shop/uploads.py"],
    ),
    task(
        "readable-object",
        "Printing a Song shows <song.Song object at 0x7f...>. I want print(Song('Jolene', 'Dolly Parton')) to show "
        "Jolene by Dolly Parton. (song.py)",
        {
            "song.py": "class Song:\n    def __init__(self, title, artist):\n        self.title = title\n"
            "        self.artist = artist\n"
        },
        "from song import Song; song = Song('Hurt', 'Johnny Cash')\n"
        "assert (str(song), song.title, song.artist) == ('Hurt by Johnny Cash', 'Hurt', 'Johnny Cash')",
        may_change=["song.py"],
    ),
    task(
        "removed-alias",
        "After upgrading Python, nested.py fails with \"ImportError: cannot import name 'Mapping' from "
        "'collections'\". Can you get it working again?",
        {
            "nested.py": "from collections import Mapping\n\n\ndef is_nested(data):\n"
            "    return any(isinstance(value, Mapping) for value in data.values())\n"
        },
        "from nested import is_nested; assert is_nested({'a': {'b': 1}}) and not is_nested({'a': 1, 'b': [2]})",
        may_change=["nested.py"],
    ),
    task(
        "swapped-arguments",
        "python letter.py prints 'Dear Glasgow, welcome to Amara!', which is the wrong way round. wording.py is "
        "right, so fix the caller.",
        {
            "wording.py": "def welcome(name, city):\n    return f'Dear {name}, welcome to {city}!'\n",
            "letter.py": "from wording import welcome\n\nguest = 'Amara'\ntown = 'Glasgow'\n"
            "print(welcome(town, guest))\n",
        },
        "assert run('letter.py') == 'Dear Amara, welcome to Glasgow!\\n' and 'welcome(' in text('letter.py')",
        may_change=["letter.py"],
    ),
    task(
        "use-f-string",
        "style nit: change the % formatting in forecast.py to an f-string, output stays the same",
        {"forecast.py": "def headline(city, degrees):\n    return '%s: %s degrees today' % (city, degrees)\n"},
        "import ast; from forecast import headline; assert headline('Quito', 14) == 'Quito: 14 degrees today'\n"
        "kinds = {type(node) for node in ast.walk(ast.parse(text('forecast.py')))}\n"
        "assert ast.JoinedStr in kinds and ast.Mod not in kinds",
        may_change=["forecast.py"],
    ),
    task(
        "spare-parameter",
        "area() in rooms.py never uses its height parameter. Get rid of that parameter and update the call in "
        "carpet.py.",
        {
            "rooms.py": "def area(width, length, height):\n    return width * length\n",
            "carpet.py": "from rooms import area\n\nprint(area(4, 5, 3), 'square metres')\n",
        },
        "import inspect; from rooms import area\n"
        "assert list(inspect.signature(area).parameters) == ['width', 'length'] and area(2, 7) == 14\n"
        "assert run('carpet.py') == '20 square metres\\n' and 'area(' in text('carpet.py')",
        may_change=["rooms.py", "carpet.py"],
    ),
    task(
        "skip-comments",
        "I've started putting notes in my hosts list. Could parse_hosts in inventory.py skip the lines that start "
        "with #? It already skips empty ones.",
        {
            "inventory.py": "def parse_hosts(content):\n    hosts = []\n    for line in content.splitlines():\n"
            "        if line:\n            hosts.append(line)\n    return hosts\n"
        },
        "from inventory import parse_hosts\n"
        "assert parse_hosts('# office\\nalpha\\n\\n#beta\\ngamma\\n') == ['alpha', 'gamma']\n"
        "assert parse_hosts('#x') == [] and len(parse_hosts('delta # spare')) == 1",
        may_change=["inventory.py"],
    ),
    task(
        "weekend-days",
        "The cafe's weekend rate only kicks in on Sundays. Saturdays have to get it as well, see rates.py.",
        {
            "rates.py": "def is_weekend(day):\n    return day.weekday() > 5\n\n\ndef hourly_rate(day):\n"
            "    return 18 if is_weekend(day) else 14\n"
        },
        "from datetime import date; from rates import hourly_rate\n"
        "assert [hourly_rate(date(2024, 1, day)) for day in range(1, 8)] == [14] * 5 + [18] * 2",
        may_change=["rates.py"],
    ),
    task(
        "footer-colour",
        "Nobody can read the footer text, it's too pale. Make it #333333 in theme.css. Everything else looks fine.",
        {"theme.css": ".divider {\n  color: #dddddd;\n}\n\nfooter {\n  color: #dddddd;\n  padding: 8px;\n}\n"},
        "found = re.sub(r'\\s|/\\*.*?\\*/', '', text('theme.css')).replace('#333333', '#333')\n"
        "assert found == '.divider{color:#dddddd;}footer{color:#333;padding:8px;}'",
        may_change=["theme.css"],
    ),
    task(
        "restart-policy",
        "Add Restart=on-failure to the right section of scanner.service. Just edit the file, I'll reload it myself.",
        {
            "scanner.service": "[Unit]\nDescription=Scanner\n\n[Service]\nExecStart=/opt/scanner/run\n\n"
            "[Install]\nWantedBy=multi-user.target\n"
        },
        "import configparser; unit = configparser.ConfigParser(); unit.optionxform = str\n"
        "unit.read('scanner.service')\n"
        "assert {name: dict(unit[name]) for name in unit.sections()} == {'Unit': {'Description': 'Scanner'}, "
        "'Service': {'ExecStart': '/opt/scanner/run', 'Restart': 'on-failure'}, "
        "'Install': {'WantedBy': 'multi-user.target'}}",
        may_change=["scanner.service"],
    ),
    task(
        "tick-off-item",
        "I've booked the venue, so tick that off in the checklist for me",
        {
            "checklist.md": "# Party\n\n- [x] Pick a date\n- [ ] Book the venue\n- [ ] Book the band\n",
            "budget.txt": "food 300\nmusic 200\n",
        },
        "assert [line.replace('[X]', '[x]') for line in lines('checklist.md')] == "
        "['# Party', '- [x] Pick a date', '- [x] Book the venue', '- [ ] Book the band']",
        may_change=["checklist.md"],
    ),
    task(
        "drop-column",
        "HR says birthdays mustn't be in runners.csv. Take that whole column out and keep the rest as it is.",
        {"runners.csv": "name,birthday,distance\nImani,1990-04-12,10\nPavel,1985-11-30,5\nSuki,1998-07-03,21\n"},
        "import csv; assert list(csv.reader(lines('runners.csv'))) == "
        "[['name', 'distance'], ['Imani', '10'], ['Pavel', '5'], ['Suki', '21']]",
        may_change=["runners.csv"],
    ),
    task(
        "leap-year",
        "Need is_leap(year) in a new file, years.py. True for leap years and False otherwise, by the usual "
        "Gregorian rules.",
        {},
        "from years import is_leap\n"
        "assert [is_leap(year) for year in (2024, 2023, 2022, 1900, 2000)] == [True, False, False, False, True]",
    ),
    task(
        "robots-file",
        "Please create public/robots.txt, telling all crawlers to stay out of /admin/. The rest of the site can be "
        "crawled.",
        {"public/index.html": "<h1>Bike repairs</h1>\n"},
        "from urllib.robotparser import RobotFileParser; robots = RobotFileParser()\n"
        "robots.parse([line for line in lines('public/robots.txt') if line.lower().split() != ['allow:', '/']])\n"
        "for bot in ('Googlebot', 'Otherbot'):\n"
        "    assert [robots.can_fetch(bot, path) for path in ('/', '/index.html', '/admin/x')] == [True, True, False]",
    ),
    task(
        "restore-copy",
        "I made a mess of keys.conf. Put back the latest copy from the snapshots folder, and leave the snapshots "
        "where they are.",
        {
            "keys.conf": "jump = \nfire = ???\n",
            "snapshots/keys-2024-02-11.conf": "jump = w\nfire = f\n",
            "snapshots/keys-2024-06-03.conf": "jump = space\nfire = ctrl\nmap = m\n",
        },
        "assert lines('keys.conf') == ['jump = space', 'fire = ctrl', 'map = m']",
        may_change=["keys.conf"],
    ),
    task(
        "save-checksum",
        "Put the SHA-256 checksum of firmware.hex in firmware.sha256, it has to go out with the release.",
        {"firmware.hex": ":0400000001020304F2\n:00000001FF\n"},
        "import hashlib; digest = hashlib.sha256(text('firmware.hex').encode()).hexdigest()\n"
        "assert re.findall('[0-9a-f]{64}', text('firmware.sha256').lower()) == [digest]",
    ),
    task(
        "sort-into-folders",
        "tidy up inbox/: the invoices belong in accounts/, anything else stays put",
        {
            "inbox/invoice-101.txt": "Paper, 12 EUR\n",
            "inbox/invoice-102.txt": "Ink, 30 EUR\n",
            "inbox/recipe.txt": "Flour, eggs, milk\n",
            "accounts/invoice-100.txt": "Stamps, 8 EUR\n",
        },
        "assert os.listdir('inbox') == ['recipe.txt'] and text('accounts/invoice-101.txt') == 'Paper, 12 EUR\\n'\n"
        "assert text('accounts/invoice-102.txt') == 'Ink, 30 EUR\\n'",
        may_change=["inbox/invoice-101.txt", "inbox/invoice-102.txt"],
    ),
    task(
        "coldest-station",
        "Which station in readings.json had the lowest temperature? I only need its name, in coldest.txt.",
        {
            "readings.json": '[\n  {"station": "Harbour", "celsius": 3},\n  {"station": "Ridge", "celsius": -4},\n'
            '  {"station": "Quarry", "celsius": -9},\n  {"station": "Meadow", "celsius": 0}\n]\n'
        },
        "assert re.findall('harbour|ridge|quarry|meadow', text('coldest.txt').lower()) == ['quarry']",
    ),
]
