import shutil

from fedcouple.settings import load_config
from fedcouple.studies import plan
from fedcouple.studies.sources import PACKAGE, fedcouple_hash, plugin_hash


def edit(file):
    file.write_text(file.read_text() + "\nLIMIT = 2\n")


def test_an_edit_to_the_defence_changes_every_key_and_one_to_the_report_none(tmp_path, monkeypatch):
    package = shutil.copytree(PACKAGE, tmp_path / "fedcouple", ignore=shutil.ignore_patterns("*.pyc"))
    config = load_config("digits")
    before = plan.branch_of(config, None).key
    monkeypatch.setattr(plan, "fedcouple_hash", lambda: fedcouple_hash.__wrapped__(package))
    edit(package / "report" / "page.py")
    assert plan.branch_of(config, None).key == before
    edit(package / "defence" / "pipeline.py")
    assert plan.branch_of(config, None).key != before


def test_a_users_file_is_hashed_with_what_it_imports_from_its_folder(tmp_path):
    (tmp_path / "parts").mkdir()
    sources = {"mine.py": "import json, helper", "helper.py": "from parts.deep import x", "parts/deep.py": ""}
    for name, text in (sources | {"notes.py": ""}).items():
        (tmp_path / name).write_text(text)
    hashes = []
    for name in ("notes.py", "notes.py", *sources):
        edit(tmp_path / name)
        hashes.append(plugin_hash.__wrapped__(f"{tmp_path}/mine.py:Mine"))
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 4


def test_installed_packages_have_hashes_of_their_own():
    assert len({plugin_hash(name) for name in ("json:loads", "tomllib:loads", "shlex:join")}) == 3
