"""An experiment's description in MLflow: the study's answer and links, and below them whatever a user has written."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from study.record.entries import Study
from study.tracking.views import links

_DESCRIPTION = "mlflow.note.content"
_DIGESTS = "study.description"  # this tag has a digest of each paragraph that we wrote
_MOST_CHARACTERS = 5000  # MLflow's limit for a tag
_MOST_PARAGRAPH_CHARACTERS = 900
_CUT_SHORT = "The report has more."


def describe(client: Any, experiment: str, study: Study, parent: str | None, answer: Sequence[str]) -> None:
    """Writes the description: the answer's first paragraph, links, the rest, the question, and a user's own text.

    `parent` is the run that has the report, if there is one yet. The links are relative, so they hold at any address of
    the server.
    """
    tags = client.get_experiment(experiment).tags
    theirs = _user_paragraphs(tags, study)
    paths = {"Report": f"#/experiments/{experiment}/runs/{parent}/artifacts/report.html"} if parent else {}
    link_line = " · ".join(f"[{name}]({path})" for name, path in (paths | links(experiment, study)).items())
    first, *others = map(_escape_markdown, [*answer, study.space.question])
    ours = list(filter(None, [first, link_line, *others]))
    # Our last paragraphs make room. The first one and the links always stay, and so does all of the user's text.
    while len(ours) > 2 and len("\n\n".join([*ours, *theirs])) > _MOST_CHARACTERS:
        ours.pop()
        if len(ours) > 2:
            ours[-1] = _CUT_SHORT
    # The digests of our old paragraphs are kept too, as the old description stays if the second call fails.
    digests = map(_digest, [*ours, *_our_paragraphs(tags, study)])
    client.set_experiment_tag(experiment, _DIGESTS, " ".join(digests))
    client.set_experiment_tag(experiment, _DESCRIPTION, "\n\n".join([*ours, *theirs]))


def _paragraphs(tags: Mapping[str, str]) -> list[str]:
    return list(filter(None, re.split(r"\s*\n\s*\n", tags.get(_DESCRIPTION, "").strip())))


def _our_paragraphs(tags: Mapping[str, str], study: Study) -> list[str]:
    """The paragraphs of the current description that we wrote, and no user has edited."""
    paragraphs = _paragraphs(tags)
    if _DIGESTS in tags:
        return [paragraph for paragraph in paragraphs if _digest(paragraph) in tags[_DIGESTS].split()]
    # Earlier versions kept no digests. They wrote a sentence, the links, and then more up to the question.
    at_the_links = next((place for place, each in enumerate(paragraphs) if "[All trials](" in each), None)
    if at_the_links is None:
        return []
    question = _escape_markdown(study.space.question)
    last = paragraphs.index(question) if question in paragraphs else len(paragraphs)
    return paragraphs[max(0, at_the_links - 1) : max(at_the_links, last) + 1]


def _user_paragraphs(tags: Mapping[str, str], study: Study) -> list[str]:
    ours = _our_paragraphs(tags, study)
    return [paragraph for paragraph in _paragraphs(tags) if paragraph not in ours]


def _digest(paragraph: str) -> str:
    return hashlib.sha256(paragraph.strip().encode()).hexdigest()[:8]


def _escape_markdown(text: str) -> str:
    """Markdown that shows this text literally. A text that is too long is cut short."""
    if len(text) > _MOST_PARAGRAPH_CHARACTERS:
        text = f"{text[:_MOST_PARAGRAPH_CHARACTERS]}…"
    return "".join(f"&#{ord(character)};" if character in "\\`*_[]<>&#|~!@$:\n" else character for character in text)
