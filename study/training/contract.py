"""The checks that every task, model and optimizer must pass. A check that fails raises Broken."""

import logging
from collections.abc import Callable
from dataclasses import replace
from traceback import format_exception_only
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

from models.backend import Backend
from models.counter import counting_flops
from models.loss import losses_of
from search_spaces.spec import plugins
from search_spaces.spec.trial import FORMULA_TOLERANCE, TrialConfig
from study.training.checkpoint import build_model
from study.training.steps.optimizer import Optimizer
from study.training.steps.step import Learner
from tasks.answers import Answers, of_each_example
from tasks.base import Task, is_solved_as
from tasks.batch import IGNORE, Batch, first_field, rows_of
from tasks.draws import Draws, Split
from tasks.measures import ACCURACY

_EXAMPLES = 64


class Broken(AssertionError):
    """A check has failed. The message says what it found."""


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise Broken(problem)


def _draw(task: Task, seed: int = 0, split: Split = "train", step: int = 0, size: int = _EXAMPLES) -> tuple[Any, Batch]:
    problems = task.draw(Draws.at(seed, split, step, size), task.levels())
    return problems, task.encode(problems, task.layout(), task.levels())


def _show_the_same(first: Batch, second: Batch) -> bool:
    """Whether two batches give a model the same inputs."""
    same_values = first.values is None or second.values is None or torch.equal(first.values, second.values)
    return same_values and torch.equal(first.tokens, second.tokens)


def targets_are_the_solvers(task: Task) -> None:
    problems, batch = _draw(task)
    for row, targets in enumerate(batch.targets.tolist()):
        problem = tree_map(Tensor.tolist, rows_of(problems, row))
        solved = task.solve(problem)
        agrees = len(solved) == len(targets) and is_solved_as(batch.targets[row], torch.tensor(solved)).all()
        _require(agrees, f"encode gives {targets} and solve gives {solved} for {problem}")


def a_batch_depends_on_seed_split_and_step_alone(task: Task) -> None:
    first = _draw(task)[1]
    _require(_show_the_same(first, _draw(task)[1]), "the same draws gave other problems: use only `draws`")
    others: list[dict[str, Any]] = [{"seed": 1}, {"split": "val"}, {"split": "test"}, {"step": 1}]
    for other in others:
        _require(not _show_the_same(first, _draw(task, **other)[1]), f"{other} gives the same batch")


def an_example_is_the_same_in_any_batch(task: Task) -> None:
    _, whole = _draw(task)
    _, half = _draw(task, step=1, size=_EXAMPLES // 2)
    _require(torch.equal(whole.targets[_EXAMPLES // 2 :], half.targets), "an example changes with its batch")


def a_batch_fits_the_layout(task: Task) -> None:
    layout = task.layout()
    _, batch = _draw(task, size=256)
    tokens = batch.tokens
    present = tokens[tokens != IGNORE] if tokens.dim() == 3 else tokens
    targets = batch.targets[batch.targets != IGNORE]
    has_real_targets = targets.dtype == torch.float32 and not task.uses_cross_entropy() and not layout.feeds_back
    _require(tokens.dtype == torch.int64, "tokens must be of type int64")
    problem = "targets must be of type int64, or float32 if the task has a loss of its own and feeds nothing back"
    _require(has_real_targets or targets.dtype == torch.int64, problem)
    values = None if batch.values is None else (batch.values.dtype, *batch.values.shape)
    expected = (torch.float32, 256, layout.length, layout.channels) if layout.channels else None
    _require(
        values == expected, f"values must be float32 [examples, length, channels], with {layout.channels} channels"
    )
    _require(tokens.shape[1] == layout.length, f"{tokens.shape[1]} tokens, and the layout's length is {layout.length}")
    _require(present.min() >= 0 and present.max() < layout.vocabulary, "a token is outside the layout's vocabulary")
    _require(batch.targets.shape == (256, layout.answers), f"targets must be [examples, {layout.answers}]")
    if task.uses_cross_entropy():
        _require(targets.min() >= 0 and targets.max() < layout.classes, "a target is outside the layout's classes")
    if batch.trace is not None:
        _require(torch.equal(batch.trace[..., -1], batch.targets), "the trace must end on the targets")
    if layout.feeds_back:
        fed = first_field(tokens)[:, layout.length - layout.answers + 1 :]  # [examples, answers - 1]
        earlier = batch.targets[:, :-1]
        _require(((fed == earlier) | (earlier == IGNORE)).all(), "with feeds_back, a target must be the next token")
    task.check_fits(layout)


def a_batch_has_the_difficulty_asked_for(task: Task) -> None:
    levels = task.levels()
    batches = []
    for level in (levels[0], levels[-1]):
        only = range(level, level + 1)
        batch = task.encode(task.draw(Draws.at(0, "train", 0, _EXAMPLES), only), task.layout(), only)
        if batch.difficulty is not None:
            _require(batch.difficulty.shape == (_EXAMPLES,), "difficulty must be [examples]")
            _require((batch.difficulty == level).all(), f"asked for level {level}, it gives another difficulty")
        batches.append(batch)
    same = _show_the_same(*batches) and torch.equal(batches[0].targets, batches[1].targets)
    _require(len(levels) == 1 or not same, "the easiest and the hardest level give the same batch: use `levels`")


def right_answers_score_one_and_wrong_ones_zero(task: Task) -> None:
    problems, batch = _draw(task)
    are_classes = task.picks_the_likeliest() and not batch.targets.is_floating_point()
    if are_classes:
        wrong = (batch.targets + 1) % task.layout().classes
    else:
        wrong = batch.targets + 1 + batch.targets.abs().max()
    for name, tokens, expected in (("right", batch.targets, 1), ("wrong", wrong, 0)):
        scores = task.score(problems, batch.targets, Answers(tokens), task.levels())
        if are_classes or ACCURACY in scores:
            found = of_each_example(scores[ACCURACY]).mean()
            _require(found == expected, f"{name} answers have an accuracy of {found}")


def each_answer_has_its_own_loss_and_decision(task: Task) -> None:
    targets = _draw(task, size=2)[1].targets[:, -8:]
    outputs = torch.randn(*targets.shape, task.layout().classes, generator=torch.Generator().manual_seed(0))
    known = targets.where(targets != IGNORE, 0)
    for name, found in (("loss", task.loss(outputs, known)), ("decide", task.decide(outputs))):
        _require(found.shape == targets.shape, f"{name} gives the shape {list(found.shape)}, not [examples, answers]")
    each_output = outputs.flatten(0, 1)[:, None]  # [examples * answers, 1, classes]
    each_target = targets.reshape(-1, 1)  # [examples * answers, 1]
    one_by_one = [losses_of(task.loss, output, target) for output, target in zip(each_output, each_target, strict=True)]
    together = losses_of(task.loss, outputs, targets).flatten()
    _require(torch.allclose(together, torch.cat(one_by_one), 1e-4, 1e-6), "an answer's loss depends on other answers")
    if targets.is_floating_point():
        _require(not task.picks_the_likeliest(), "real targets need a method decide, as the default picks a class")


def shortcuts_answer_in_the_targets_shape(task: Task) -> None:
    problems, batch = _draw(task)
    shortcuts = task.shortcuts(problems, task.levels(), task.layout())
    _require(shortcuts, "there is no shortcut: give at least a constant guess")
    for name, answers in shortcuts.items():
        _require(answers.tokens.shape == batch.targets.shape, f"{name} has the shape {list(answers.tokens.shape)}")


def batches_are_made_on_the_device_without_reading_it(task: Task) -> None:
    _draw(task, size=1)  # what a task makes once, such as a pool of problems, may be made on the CPU
    with FakeTensorMode(allow_non_fake_inputs=True):  # it raises on a read, and on tensors from two devices
        draws = Draws.at(0, "train", step=3, size=8, device="meta")
        problems = task.draw(draws, task.levels())
        batch = task.encode(problems, task.layout(), task.levels())
        batch = task.disturb(batch, draws)
    _require(batch.tokens.device.type == batch.targets.device.type == "meta", "a tensor is not on draws.device")


def the_parameters_are_counted_right(config: TrialConfig) -> None:
    built = sum(parameter.numel() for parameter in build_model(config, 0).parameters())
    _require(built == config.parameters, f"the network has {built:,} parameters, and says {config.parameters:,}")


def the_flops_are_counted_right(config: TrialConfig) -> None:
    if not config.model.has_formula("flops"):
        return
    _, batch = _draw(config.task, size=2)
    if batch.difficulty is None:
        batch = replace(batch, difficulty=torch.full([2], config.layout.hardest))
    unrolls = config.model.most_unrolls(config.layout)
    model = build_model(config, 0)
    backend = Backend(model)
    backend.with_a_loss = []  # a module's extra loss is not charged to the budget
    as_one_stage = config.model_copy(update={"stages": [], "train": config.train.model_copy(update={"batch_size": 2})})
    learner = Learner(backend, as_one_stage, stage=0)
    learner.step(batch, unrolls)  # with segments, the first step has an extra forward pass, which must not be counted
    with counting_flops() as counter:
        for loop_pass in learner.passes(unrolls):
            learner.add_pass(batch, loop_pass, torch.zeros(1, dtype=torch.long))
    counted = counter.get_total_flops() / len(batch.tokens)
    said = as_one_stage.step_flops(unrolls) // len(batch.tokens)
    problem = f"training takes {counted:,.0f} FLOPs an example, and it says {said:,}. Without flops(), they are counted"
    _require(abs(said - counted) <= FORMULA_TOLERANCE * counted, problem)


def logits_have_their_shape_and_see_no_later_token(config: TrialConfig) -> None:
    layout = config.layout
    model = build_model(config, 0).eval()
    _, batch = _draw(config.task, size=4)
    for parameter in model.parameters():  # a layer that starts at zero would hide a leak from later tokens
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    unrolls = config.model.most_unrolls(layout)
    every_unroll = config.dense or bool(layout.gates)
    logits = model(batch, unrolls, every_unroll)  # [readouts, examples, answers, outputs]
    shape = [unrolls if every_unroll else 1, len(batch.tokens), layout.answers, layout.outputs]
    gate = ". The last of sizes.outputs is the gate" if layout.gates else ""
    _require(list(logits.shape) == shape, f"the logits have the shape {list(logits.shape)}, not {shape}{gate}")
    if layout.causal:
        another_last = (batch.tokens[:, -1:].clamp(min=0) + 1) % layout.vocabulary
        tokens = torch.cat([batch.tokens[:, :-1], another_last], dim=1)
        values = None if batch.values is None else torch.cat([batch.values[:, :-1], batch.values[:, -1:] + 1], dim=1)
        changed = model(replace(batch, tokens=tokens, values=values), unrolls, every_unroll)
        before_it = layout.answers - 1 if layout.stride == 1 else layout.answers  # the answers before the last token
        is_unchanged = torch.allclose(logits[:, :, :before_it], changed[:, :, :before_it], atol=1e-5)
        _require(is_unchanged, "an answer sees the token after it")


def the_optimizer_goes_on_from_its_state_dict(config: TrialConfig) -> None:
    if not config.train.has_a_plugins_optimizer:
        return

    def step(optimizer: Optimizer, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            optimizer.step([torch.randn_like(weight) for weight in optimizer.parameters.values()], config.train.lr)

    networks = [build_model(config, 0), build_model(config, 0)]
    unbroken, restored = (Optimizer(network, config.train) for network in networks)
    for seed in range(2):
        step(unbroken, seed)
    networks[1].load_state_dict(networks[0].state_dict())
    restored.restore({name: tensor.clone() for name, tensor in unbroken.state.items()})
    for optimizer in (unbroken, restored):
        step(optimizer, 2)
    is_the_same = all(map(torch.equal, unbroken.parameters.values(), restored.parameters.values()))
    _require(is_the_same, "it takes another step after load_state_dict. Keep all that it remembers in `state`")


TASK_CHECKS: list[Callable[[Task], None]] = [
    a_batch_fits_the_layout,
    right_answers_score_one_and_wrong_ones_zero,
    each_answer_has_its_own_loss_and_decision,
]
GENERATOR_CHECKS: list[Callable[[Task], None]] = [
    targets_are_the_solvers,
    a_batch_depends_on_seed_split_and_step_alone,
    an_example_is_the_same_in_any_batch,
    a_batch_has_the_difficulty_asked_for,
    shortcuts_answer_in_the_targets_shape,
    batches_are_made_on_the_device_without_reading_it,
]
MODEL_CHECKS: list[Callable[[TrialConfig], None]] = [
    the_parameters_are_counted_right,
    the_flops_are_counted_right,
    logits_have_their_shape_and_see_no_later_token,
    the_optimizer_goes_on_from_its_state_dict,
]


def problems(config: TrialConfig) -> dict[str, str | None]:
    """Runs every check on a configuration. Returns each check's problem by its name, or None where it passes."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # it logs the errors that it also raises
    logger.disabled = True
    of_the_task = [*TASK_CHECKS, *(GENERATOR_CHECKS if config.task.generates() else [])]
    subjects: list[tuple[Any, Any]] = [(check, config.task) for check in of_the_task]
    subjects += [(check, config) for check in MODEL_CHECKS]
    return {check.__name__: _problem(check, subject, config.plugin) for check, subject in subjects}


def _problem(check: Callable[[Any], None], subject: Any, plugin: str | None) -> str | None:
    try:
        check(subject)
    except Broken as error:
        return str(error)
    except Exception as error:  # The user's code can raise anything.
        return str(plugins.blame(error, plugin) or format_exception_only(error)[0].splitlines()[0])
    return None
