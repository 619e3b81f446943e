import functools

import pytest
from sources import story, write_source


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Gives the folder of a tiny model of an architecture."""

    @functools.cache
    def folder_of(architecture="llama", start_token=False):
        return write_source(tmp_path_factory.mktemp(architecture), architecture, start_token)

    return folder_of


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text(story(), encoding="utf-8")
    return path
