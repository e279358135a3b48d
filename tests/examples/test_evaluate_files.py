import re
from pathlib import Path


def test_each_example_gets_its_own_file_and_returns_its_own(example, tmp_path):
    copies = dict(re.findall(r"^right (\S+) -> (.*)", example("evaluate_files"), re.MULTILINE))
    assert all(Path(path).is_relative_to(tmp_path / "cleaned") for path in copies.values())
    assert {name: Path(path).read_text().split() for name, path in copies.items()} == {
        "club.txt": ["al@example.org", "bo@example.org"],
        "shop.txt": ["cy@example.org", "di@example.org"],
        "team.txt": ["ed@example.org"],
    }
    assert len(list(tmp_path.glob("runs/*/call.jsonl"))) == 3
