"""An experiment's description in MLflow: the study's answer and links, and below them whatever a user has written."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from study.record.entries import Study
from study.tracking.views import links

_DESCRIPTION = "mlflow.note.content"
_OURS = "study.description"  # a digest of each paragraph that we wrote
_MOST_CHARACTERS = 5000  # of a tag
_MOST_PARAGRAPH_CHARACTERS = 900
_CUT_SHORT = "The report has more."


def describe(client: Any, experiment: str, study: Study, parent: str | None, answer: Sequence[str]) -> None:
    """`parent` is the run that has the report. The links are relative, so they hold at any address of the server."""
    tags = client.get_experiment(experiment).tags
    theirs = _of_a_user(tags, study)
    paths = {"Report": f"#/experiments/{experiment}/runs/{parent}/artifacts/report.html"} if parent else {}
    line = " · ".join(f"[{name}]({path})" for name, path in (paths | links(experiment, study)).items())
    first, *others = map(_as_text, [*answer, study.space.question])
    ours = list(filter(None, [first, line, *others]))
    while len(ours) > 2 and len("\n\n".join([*ours, *theirs])) > _MOST_CHARACTERS:
        ours[-2:] = [_CUT_SHORT] if len(ours) > 3 else ours[-2:-1]
    # Until the second tag is set, the first still names the paragraphs that the old description has of ours.
    client.set_experiment_tag(experiment, _OURS, " ".join([*map(_digest, ours), *map(_digest, _of_ours(tags, study))]))
    client.set_experiment_tag(experiment, _DESCRIPTION, "\n\n".join([*ours, *theirs]))


def _paragraphs(tags: Mapping[str, str]) -> list[str]:
    return list(filter(None, re.split(r"\s*\n\s*\n", tags.get(_DESCRIPTION, "").strip())))


def _of_ours(tags: Mapping[str, str], study: Study) -> list[str]:
    paragraphs = _paragraphs(tags)
    if _OURS in tags:
        return [paragraph for paragraph in paragraphs if _digest(paragraph) in tags[_OURS].split()]
    # Earlier versions kept no digests. They wrote a sentence, the links, and then more up to the question.
    at_the_links = next((place for place, each in enumerate(paragraphs) if "[All trials](" in each), None)
    if at_the_links is None:
        return []
    question = _as_text(study.space.question)
    last = paragraphs.index(question) if question in paragraphs else len(paragraphs)
    return paragraphs[max(0, at_the_links - 1) : max(at_the_links, last) + 1]


def _of_a_user(tags: Mapping[str, str], study: Study) -> list[str]:
    ours = _of_ours(tags, study)
    return [paragraph for paragraph in _paragraphs(tags) if paragraph not in ours]


def _digest(paragraph: str) -> str:
    return hashlib.sha256(paragraph.strip().encode()).hexdigest()[:8]


def _as_text(text: str) -> str:
    """Markdown that shows just these characters."""
    if len(text) > _MOST_PARAGRAPH_CHARACTERS:
        text = f"{text[:_MOST_PARAGRAPH_CHARACTERS]}…"
    return "".join(f"&#{ord(character)};" if character in "\\`*_[]<>&#|~!@$:\n" else character for character in text)
