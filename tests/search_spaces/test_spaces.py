import json
import re
from collections import Counter
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import ROOT, command, command_json, what_it_needs, write_space

from models.catalog import TransformerConfig
from search_spaces.load.catalog import shipped
from search_spaces.load.json_schema import json_schema
from search_spaces.load.writer import to_yaml
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Region
from search_spaces.spec.schema import Asha
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.changes import Stored, grow
from search_spaces.validate.space import ValidSpace, read_space
from study.record.storage import Storage
from study.session import estimate
from study.session.estimate import searched_share
from study.training.trainer import Trainer
from tasks.errors import BadInput
from tasks.reading.files import Files
from tasks.reading.text import decode

CLEAN = """\
question: Why? Café
budget: {flops: 1e9}
task: {kind: pointer, states: 8}
model:
  width: 32
  heads: {choice: [2, 4]}
train:
  lr: {log_uniform: [1e-3, 1e-2]}
arms:
  deep:
    model:
      depth: {int: [2, 3]}
  looped:
    model:
      depth: 1
      loop: {kind: fixed, unrolls: 3}
scales:
  big:
    budget: {steps: 25_000}
    arms.looped.model.loop: {kind: aligned}
"""


@pytest.fixture
def read(tmp_path):
    def read(text=CLEAN, *flags, scale=None):
        (path := tmp_path / "space.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_space(path, scale, flags).space

    return read


def continued(stored, new, written):
    """As a study that has a trial in each arm would go on."""
    configs = {
        name: ArmConfigs(None, [Region(arm, Files()).config(first_point(arm))], True) for name, arm in new.arms.items()
    }
    points = {name: [first_point(arm)] for name, arm in stored.arms.items()}
    return grow(Stored([stored], written, points, Files()), ValidSpace(new, [], configs, {}, Files(), [], [])).space


def first_point(arm):
    return Region(arm, Files()).grid_point(0)


def scales(name):
    return dict.fromkeys([None, "smoke", "paper", *yaml.safe_load(shipped()[name].read_text())["scales"]])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scale"), [(name, scale) for name in shipped() for scale in scales(name)])
def test_a_shipped_space_is_valid_and_reads_back_from_its_resolved_form(name, scale, read, tmp_path):
    needs = what_it_needs(name)
    valid = read_space(name, scale, needs)
    space = valid.space
    valid.files.keep_in(Storage(str(tmp_path)))  # as in a study's folder
    assert read(to_yaml(space)) == space


def test_the_json_schema_accepts_every_shipped_space_and_refuses_a_typo():
    kind = jsonschema.validators.validator_for(schema := json_schema())
    kind.check_schema(schema)
    for path in shipped().values():
        space = yaml.safe_load(path.read_text())
        kind(schema).validate(space)
        assert not kind(schema).is_valid({**space, "train": {"learning_rate": 1}})


def test_only_task_and_budget_are_required(read):
    space = read("task: {kind: pointer}\nbudget: {steps: 3}")
    assert space == read("question:\ntask: {kind: pointer}\nbudget: {steps: 3}")
    assert list(space.arms) == ["main"]
    assert space.arms["main"].model["width"] == 64


def test_the_scale_then_set_then_the_arm(read):
    arms = read(CLEAN, "budget.steps=7", "model.stem=2", "arms.deep.model.stem=1", scale="big").arms
    assert [arm.budget.steps for arm in arms.values()] == [7, 7]
    assert [arm.model["stem"] for arm in arms.values()] == [1, 2]
    assert arms["looped"].model["loop"] == {"kind": "aligned", "margin": 0, "grow": 0}


def test_the_later_of_two_ways_to_say_one_thing_replaces_the_earlier(read):
    text = CLEAN.replace("  width: 32", "  width: 32\n  mlp_ratio: 1.5") + "confirm: {baseline: deep}"
    space = read(text, "arms.deep.model.mlp_width=7", "confirm.pairs=[[deep, looped]]")
    assert [(arm.model.get("mlp_width"), arm.model.get("mlp_ratio")) for arm in space.arms.values()] == [
        (7, None),
        (None, 1.5),
    ]
    assert (space.confirm.baseline, space.confirm.pairs) == (None, [["deep", "looped"]])
    assert TransformerConfig(width=32, mlp_ratio=1.5).hidden == 48


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ({"int": [32, 80], "step": 16}, {32: 0.25, 48: 0.25, 64: 0.25, 80: 0.25}),
        ({"uniform": [0.1, 0.4], "step": 0.1}, {0.1: 0.25, 0.2: 0.25, 0.3: 0.25, 0.4: 0.25}),
        ({"log_int": [1, 4]}, {1: 0.5, 2: 0.232, 3: 0.153, 4: 0.114}),  # ln((n + ½) / (n − ½)) / ln 9
    ],
)
def test_a_stepped_or_logarithmic_range_gives_each_value_its_share(written, values):
    axis = Range.parse(written)
    counts = Counter(axis.value(axis.at(number / 1000)) for number in range(1000))
    assert {value: count / 1000 for value, count in counts.items()} == pytest.approx(values, abs=0.002)
    assert list(axis.steps) == list(values)
    assert all(axis.coordinate(value) == value for value in values)
    assert axis.coordinate(min(values) + 0.05) is None


def test_a_range_is_replaced_whole(read):
    assert read(CLEAN, "train.lr={uniform: [0.1, 0.2]}").arms["deep"].train["lr"] == {"uniform": [0.1, 0.2]}


def test_null_removes_an_arm_or_restores_a_default(read):
    arms = read(CLEAN, "arms.deep=null", "arms.looped.model.width=null").arms
    assert list(arms) == ["looped"]
    assert arms["looped"].model["width"] == 64


def test_an_empty_heading_changes_nothing(read):
    arms = read(CLEAN.replace("arms:\n", "arms:\n  plain:\n  bare:\n    model:\n")).arms
    assert arms["plain"] == arms["bare"]
    assert arms["plain"].model["width"] == 32


def test_a_multiplied_budget_follows_the_scale(read):
    assert read(CLEAN, "arms.deep.budget.times=4", scale="big").arms["deep"].budget.steps == 100_000
    assert read(CLEAN, "arms.deep.budget.times=4").arms["deep"].budget.flops == 4e9


def test_a_sweep_makes_an_arm_of_each_combination(read):
    sweep = "arms.looped.sweep={model.loop.unrolls: [1, 2], train.lr: [0.5]}"
    arms = read(CLEAN, sweep, "arms.looped.train.dense_supervision=true").arms
    assert list(arms) == ["deep", "looped-unrolls_1-lr_0.5", "looped-unrolls_2-lr_0.5"]
    assert arms["looped-unrolls_2-lr_0.5"].model["loop"]["unrolls"] == 2


@pytest.mark.parametrize("name", ["uniform", "choice", "budget", "baseline", "arms"])
def test_an_arm_may_have_the_name_of_a_key(read, name):
    text, flags = (
        CLEAN.replace("  deep:", f"  {name}:"),
        [f"arms.{name}.train.clip=2", f"arms.{name}={{model.stem: 1}}"],
    )
    assert list(read(text, *flags).arms.values()) == list(
        read(CLEAN, "arms.deep.train.clip=2", "arms.deep.model.stem=1").arms.values()
    )
    changed = read(text, f"arms.{name}.published.parameters=5")
    assert continued(read(text), changed, ["arms"]) == changed


@given(st.permutations(["model.loop.margin: 2", "model.loop.kind: aligned", "model: {width: 8}", "model.depth: 3"]))
def test_the_order_of_keys_and_flags_changes_nothing(tmp_path_factory, lines):
    def model(lines, flags):
        path = tmp_path_factory.getbasetemp() / "ordered.yaml"
        path.write_text("\n".join(["task.kind: pointer", "budget.steps: 1", *lines]))
        return read_space(path, None, flags).space.arms["main"].model

    found = model(lines, [])
    assert (found["loop"], found["width"], found["depth"]) == ({"kind": "aligned", "margin": 2, "grow": 0}, 8, 3)
    assert model([], [line.replace(": ", "=", 1) for line in lines]) == found


def test_a_sweep_can_be_over_a_kind_and_a_multiple_of_the_budget(read):
    sweep = "sweep: {model: {width: [8, 16], kind: [encoder_decoder]}, budget.times: [2]}"
    arms = read(f"task: {{kind: collatz}}\nbudget: {{steps: 3}}\n{sweep}").arms
    assert {name: (arm.model["width"], arm.budget.steps) for name, arm in arms.items()} == {
        f"width_{width}-kind_encoder_decoder-times_2": (width, 6) for width in (8, 16)
    }


def test_dotted_keys_work_in_a_list(read):
    assert read(CLEAN + "stages: [{task.max_hops: 2}]") == read(CLEAN + "stages: [{task: {max_hops: 2}}]")


@pytest.mark.parametrize(
    ("more", "flag", "message"),
    [
        ("sweep: {train.clip: [1, 2]}", "arms.deep.train.clip=3", "the sweep overrides this"),
        ("sweep: {train.clip: [1, 2]}", "train.clip=3", "the sweep overrides this"),
        ("stages: [{share: 10}, {}]", "budget.steps=4", "stage 1 of the arm deep would get no step"),
        ("stages: [{replay: 9}, {}]", "budget.steps=4", "replay has no effect in the first stage"),
        ("eval.val: [{temperature: 1}]", "objective.metric=val/temperature_1/repeat_rate", "cannot rank trials"),
        ("eval.test: [{experiences: [[1, 2, 3]]}]", "task.kind=lego", "experiences.2 is 3"),
        ("", "task.states={choice: [8, 16]}", r"Pin it.*states: 8"),
    ],
)
def test_what_would_not_run_as_written_is_refused(read, more, flag, message):
    with pytest.raises(BadInput, match=message):
        read(CLEAN + more, flag)


def test_a_pinned_exam_allows_a_range_under_task(read):
    assert read(CLEAN, "task.max_hops={int: [2, 4]}", "eval.task.max_hops=4").eval.task == {"max_hops": 4}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  width", "  widht", r"line 5: model.widht \(set to 32\) is not a known key. Did you mean width\?"),
        ("budget: {f", "bugdet: {f", r"line 2: .*Did you mean budget\?"),
        ("unrolls: 3", "unroll: 3", r"line 16: .*Did you mean unrolls\?"),
        ("    model:\n      depth: 1", "    modle:\n      depth: 1", r"line 14: .*Did you mean model\?"),
        ("states: 8", "state: 8", r"line 3: .*Did you mean states\?"),
        ("kind: pointer", "kind: pointr", r"line 3: .*Did you mean pointer\?"),
        ("[2, 3]", "[3, 2]", r"line 12: .*wrong way round. Write \{int: \[2, 3\]\}"),
        ("[2, 3]", "[0, 3]", r"line 12: model.depth is 0, but it should be greater than or equal to 1"),
        ("{int: [2, 3]}", "[2, 3]", r"line 12: .*\{choice: \[2, 3\]\}.*\{int: \[2, 3\]\}"),
        ("{int: [2, 3]}", "{uniform: [2, 3]}", r"line 12: model.depth takes whole numbers"),
        ("{int: [2, 3]}", "{uniform: [2, 3], int: [2, 8]}", r"line 12: .*a range has one key"),
        ("{int: [2, 3]}", "{stepp: 2, int: [2, 8]}", r"line 12: .*Did you mean step\?"),
        ("{int: [2, 3]}", "{step: 4, int: [2, 8]}", r"line 12: .*steps of 4 from 2 miss 8. End it at 6"),
        ("{int: [2, 3]}", "{step: 0.5, int: [2, 8]}", r"line 12: .*a whole number above 0"),
        ("{int: [2, 3]}", "{step: 2, log_int: [2, 8]}", r"line 12: .*only int and uniform take a step"),
        ("{int: [2, 3]}", "{log_int: [0, 8]}", r"line 12: .*must start above 0"),
        ("  width: 32", "  width: 32\n  mlp_width: 8\n  mlp_ratio: 2", r"line 7: model.mlp_ratio .*no effect"),
        ("train:\n", "model.width: 8\ntrain:\n", r"line 7: model.width is given twice; first at .*line 5"),
        ("{choice:", "{choise:", r"line 6: .*Did you mean choice\?"),
        ("[1e-3,", "[0,", r"line 8: .*must start above 0"),
        ("[2, 4]", "[3, 5]", r"line 10: the arm deep has no valid configuration: 3 heads do not divide the width 32"),
        ("unrolls: 3", "unrolls: 3, margin: 0", r"line 16: model.loop.margin .*no effect in the arm looped"),
        ("  width: 32", "  width: 32\n  width: 16", r"line 6: width is given twice; first at .*line 5"),
        ("  width: 32", "  width: true", r"line 5: model.width is true, but it should be a number"),
        ("  width: 32", "  width:", r"line 5: model.width has no value"),
        ("  width: 32", "\twidth: 32", r"line 5: .*tab.*Indent with spaces"),
        ("  deep:", "  no:", r'line 10: .*Write "no":'),
        ("{log_uniform: [1e-3, 1e-2]}", "0,003", r"line 8: .*decimal point"),
        ("[1e-3, 1e-2]", "[0,001, 0,01]", r"line 8: .*Write 0.001"),
        ("{flops: 1e9}", "{steps: 25,000}", r"line 2: .*no comma"),
        ("{flops: 1e9}", "{flops: 1e9, steps: 3}", r"line 2: budget: a budget is"),
        ("budget: {flops: 1e9}\n", "", r"budget is required"),
        ("states: 8", "states: {int: [4, 8]}", r"line 3: .*different problems. Pin it"),
        ("Why? Café", "!!python/object/apply:os.getpid []", r"line 1: a space file has no tags"),
        ("Why? Café", "&a [*a]", r"line 1: \*a has no finished"),
        ("Why? Café", "[" * 5000, r"line 1: .*nested deeper"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_line(read, old, new, message):
    assert old in CLEAN
    with pytest.raises(BadInput, match=message):
        read(CLEAN.replace(old, new, 1))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("model.depth=2", "every arm overrides this"),
        ("arms.lopped.model.depth=2", r"Did you mean looped\?"),
        ("train.lr", "PATH=VALUE"),
        ("arms.deep.train.dense_supervision=true", "no effect in the arm deep"),
        ("objective.metric=test/loss", "start with val/"),
        ("objective.metric=val/acuracy", r"Did you mean val/accuracy\?"),
        ("confirm.baseline=dep", r"Did you mean deep\?"),
        ("eval.test=[{states: 9}]", "at most 8 states"),
        ("eval.test=[{name: far, hops: 8}, {name: far, hops: 9}]", "two slices are named far"),
        ("eval.test=[{hop: 9}]", r"Did you mean hops\?"),
        ("eval.examples={int: [1, 2]}", "Only settings under task, model and train"),
        ("search.sampler=grid", "train.lr is continuous"),
        ("constraints.parameters.max=10", r"parameters are above constraints.parameters.max \(10\)"),
        ("ladder=[0.5, 1]", "leave the share 1 out"),
        ("ladder=[0.5, 0.5]", "a share is given twice"),
        ("ladder=[0]", "greater than or equal to"),
        ("confirm.target=0.9", "read off a ladder"),
        ("confirm.target=90", "test/accuracy lies between 0 and 1"),
        ("confirm.margin=1", "test/accuracy lies between 0 and 1"),
        ("confirm.pairs=[[deep, loped]]", r"Did you mean looped\?"),
        ("confirm.pairs=[[deep, looped], [looped, deep]]", "is given once"),
        ("confirm.pairs=[deep, looped]", "should be a valid list"),
        ("confirm={baseline: deep, pairs: [[deep, looped]]}", "keep one"),
        ("search.start=[{train.lrr: 0.005}]", r"which no arm searches. Did you mean train.lr\?"),
        ("search.start=[{train.lr: 0.5}]", "outside the ranges of every arm"),
        ("train.backend={choice: [auto, reference]}", "cannot be a range"),
        ("model.width=65536", "above the limit"),
        ("sweep={train.clip: [1, 1]}", "two arms would be named"),
    ],
)
def test_a_wrong_flag_says_what_to_change(read, flag, message):
    with pytest.raises(BadInput, match=message):
        read(CLEAN, flag)


def test_aliases_cannot_blow_a_file_up(read):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 20))
    with pytest.raises(BadInput, match="aliases expanded"):
        read(bomb)
    with pytest.raises(BadInput, match="larger than the limit"):
        read("#" * 1_000_001)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace("  ", "\xa0\xa0"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("1e9", "1E+9").replace("1e-3", '"0.001"').replace("32", "'32'"),
        CLEAN.replace("1e9", "1_000_000_000").replace("[2, 4]", "[2,4]"),
        CLEAN.replace("    model:\n      depth: {", "    model: &m\n      depth: {").replace(
            "depth: 1", "<<: *m\n      depth: 1"
        ),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    ],
    ids=range(13),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, variant):
    assert read(variant) == read(CLEAN)


@given(
    st.text("aeiou éèüößñçÅ°±×€–“”’…", min_size=1, max_size=40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]),
)
@settings(max_examples=300)
def test_a_short_file_is_decoded_in_each_encoding(question, encoding):
    text = f"question: Is {question} so?\ntask: {{kind: pointer}}\nbudget: {{steps: 3}}\n"
    data = text.encode(encoding)
    accents = [character for character in data.decode(errors="replace") if not character.isascii()]
    assume(encoding != "cp1252" or 2 * accents.count("\ufffd") > len(accents))  # or it is mostly UTF-8 too
    assert decode(data, "file") == text


PIECES = [*"{}[]:,&*!-#'\"\t\n ", "null", "1e999", "true", "0", "choice", "{}", "[]", "kind", "arms", "sweep", "<<"]
PATHS = [
    *("task", "task.kind", "model", "model.loop", "model.loop.kind", "train", "budget", "budget.times", "arms"),
    *("arms.deep", "arms.deep.budget", "eval", "eval.task", "eval.test", "eval.val", "asha", "sweep", "name", "notes"),
    *(
        "constraints",
        "constraints.steps",
        "published",
        "scales",
        "search.seed",
        "ladder",
        "search.start",
        "confirm.pairs",
        "model.width",
        "train.lr",
    ),
]
values = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 0.5, 1e300, "", "x", "aligned"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["choice", "int", "log_int", "step", "kind", "times", "hops", "min", "model", "a.b"]),
            inner,
            max_size=2,
        )
    ),
    max_leaves=4,
)


def reads_or_refuses(folder, text, flags=()):
    (path := folder / "mangled.yaml").write_text(text, encoding="utf-8")
    try:
        assert read_space(path, None, flags).space.arms
    except BadInput as error:
        assert "mangled.yaml" in str(error) or "--set" in str(error)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 6), st.sampled_from(PIECES)), max_size=3))
def test_mangled_text_never_gives_a_traceback(tmp_path_factory, edits):
    text = CLEAN
    for at, cut, piece in edits:
        text = text[:at] + piece + text[at + cut :]
    reads_or_refuses(tmp_path_factory.getbasetemp(), text)


@settings(max_examples=500)
@given(st.sampled_from(PATHS), values)
def test_a_value_of_any_shape_never_gives_a_traceback(tmp_path_factory, path, value):
    reads_or_refuses(tmp_path_factory.getbasetemp(), CLEAN, [f"{path}={json.dumps(value)}"])


def test_a_continued_study_keeps_the_defaults_that_it_began_with(read):
    older, now = read(CLEAN, "train.warmup=0.3"), read(CLEAN, "search.trials_per_arm=20")
    space = continued(older, now, written=["search.trials_per_arm"])
    assert space.arms["deep"].train["warmup"] == 0.3
    assert space.search.trials_per_arm == 20
    with pytest.raises(BadInput, match=r"arms.deep.train.warmup was 0.3 and is now 0.05.*--name"):
        continued(older, now, written=["arms.deep.train.warmup"])


def test_a_dry_run_writes_nothing(capsys, tmp_path):
    space = ROOT / "tests" / "fixtures" / "iso_flop_0.1.0.yaml"
    plan = command_json(capsys, "launch", "--space", space, "--dry-run", "--out", tmp_path / "runs")
    assert plan["arms"]["fixed"]["flops"] == [8e11, 8e11]
    assert plan["arms"]["fixed"]["parameters"] == [74_384, 174_800]
    assert not list(tmp_path.iterdir())


def test_spaces_lists_them_and_prints_one(capsys, read):
    assert command_json(capsys, "spaces").keys() == shipped().keys()
    assert read(command(capsys, "spaces", "iso_flop")[1]).arms == read_space("iso_flop").space.arms


def test_an_estimate_counts_what_asha_saves_and_writes_nothing(capsys, tmp_path):
    assert searched_share(None, 9) == searched_share(Asha(spare=1), 9) == searched_share(Asha(), 2) == 1
    assert searched_share(Asha(first_rung=0.5), 2000) == pytest.approx(0.75, abs=0.02)
    flags = ("--scale", "smoke", "--dry-run", "--estimate", "--max-concurrent", "1", "--out", tmp_path / "runs")
    assert command_json(capsys, "launch", "--space", "collatz_transplant", *flags)["workers"] == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("workers", [1, 2])
def test_an_estimate_adds_up_what_each_trial_takes(capsys, tmp_path, monkeypatch, workers):
    """On a clock by which a step takes 1 s, a validation 10 s, and the test at a trial's end 100 s."""
    now = [0.0]

    def taking(seconds, work):
        def timed(trainer, *arguments, **options):
            now[0] += seconds(*arguments, **options)
            return work(trainer, *arguments, **options)

        return timed

    monkeypatch.setattr(estimate, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(estimate, "local_workers", lambda *_: workers)
    monkeypatch.setattr(estimate, "contention_slowdown", lambda _: 1.5)
    monkeypatch.setattr(Trainer, "train_steps", taking(lambda count: count, Trainer.train_steps))
    monkeypatch.setattr(Trainer, "validate", taking(lambda: 10, Trainer.validate))
    monkeypatch.setattr(Trainer, "test", taking(lambda ended: 100 * ended, Trainer.test))
    space = write_space(tmp_path, arms={"a": {}, "b": {"budget": {"steps": 20}}}, asha=False)
    plan = command_json(capsys, "launch", "--space", space, "--dry-run", "--estimate", "--out", tmp_path)

    trials = sum(7 * (steps + 4 * 10 + 0.1) + 2 * 100 for steps in (8, 20))  # 5 search and 2 confirm trials an arm
    assert plan["seconds"] == pytest.approx(25 + 1.5 * trials / workers)


def test_the_manual_has_every_key():
    manual = "".join(
        (ROOT / "docs" / page).read_text() for page in ("spaces.md", "tasks.md", "loops.md", "data.md", "pretrained.md")
    )
    named = {word for code in re.findall(r"`([^`\n]+)`", manual) for word in re.findall(r"\w+", code)}

    def keys(schema):
        found = set(schema.get("properties", ())) if isinstance(schema, dict) else set()
        inner = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
        return found.union(*map(keys, inner))

    assert "max_unrolls" in keys(json_schema())
    assert keys(json_schema()) - named == {"$schema"}


def test_removing_an_arm_removes_its_pairs():
    assert read_space("recurrent_depth", settings=["arms.fixed_4=null", "arms.aligned=null"]).space.confirm.pairs == [
        ["rec_4x4", "fixed_4_long"],
        ["margin_4_dense", "margin_4"],
    ]
    assert len(read_space("lego_shapes", settings=["arms.untied=null"]).space.confirm.pairs) == 2
