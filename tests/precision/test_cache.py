import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ctx_tf.precision import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ctx_tf" / "models"


def fetch(subject, value):
    """What the cache holds for the subject, which is `value` unless it held something before."""
    arrays, description = cache.cached(subject, lambda: ({"a": np.full(100, value)}, {"b": value}))
    assert description == {"b": arrays["a"][0]}
    return description["b"]


def test_an_entry_lasts_until_its_subject_or_the_software_changes(folder, monkeypatch):
    assert [fetch("a", 1), fetch("a", 2), fetch("b", 3)] == [1, 1, 3]
    monkeypatch.setattr(cache, "_software", lambda: "another release")
    assert fetch("a", 4) == 4


@pytest.mark.parametrize("damage", [lambda _: b"", lambda x: x[:-9], lambda x: x[:-1] + b"!"])
def test_a_damaged_entry_is_made_again(folder, damage):
    fetch("a", 1)
    [file] = folder.glob("*.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    assert [fetch("a", 2), fetch("a", 3)] == [2, 2]


def test_the_entry_used_longest_ago_goes_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    fetch("a", 1), fetch("b", 2)
    (folder / "mine.safetensors").write_bytes(bytes(5000))
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    assert [fetch("a", 0), fetch("c", 3), fetch("a", 0), fetch("b", 4)] == [1, 3, 1, 4]
    assert (folder / "mine.safetensors").exists()


def test_a_folder_that_cannot_be_written_costs_only_time(folder, caplog):
    folder.parent.touch()
    assert [fetch("a", 1), fetch("a", 2)] == [1, 2]
    assert "XDG_CACHE_HOME" in caplog.text


def test_of_several_at_once_one_makes_the_entry(folder):
    together = threading.Barrier(4)

    def start(value):
        together.wait()
        return fetch("a", value)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(start, range(4)))) == 1
