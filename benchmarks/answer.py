"""The time until the flagship's multipliers are as narrow as it asks, here and with stock parts.

Our side is the real study. The stock side is what a researcher would write: torch's layers, and one Ray Tune run a
search, with Optuna, ASHA and the MLflow callback. Each of its repeats runs the whole ladder. It is measured on a few
repeats, and scaled to as many as each family needed in our study.

The stock side is given our task's batches and our Muon in float32, which is faster on a CPU than torch's. It stores
no checkpoint, and its ladder is not extended.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from collections import defaultdict
from contextlib import chdir
from pathlib import Path
from typing import Any

import optuna
import torch
from torch import Tensor, nn
from watch import launch

from search_spaces.spec.ladder import contenders
from search_spaces.spec.paths import flatten, nest
from search_spaces.spec.region import Region
from search_spaces.spec.schedules import learning_rate
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace, read_space
from study.analysis.results import Results
from study.cluster.connection import connect
from study.cluster.private_ray import usable_cpus
from study.cluster.request import Request
from study.record.folder import Folder
from study.tracking.store import QUIET_ENVIRONMENT
from study.training.steps.optimizer import Optimizer
from tasks.batch import Batch
from tasks.draws import Draws, Split

SPACE = "iso_flop"


class StockLoop(nn.Module):
    def __init__(self, config: TrialConfig) -> None:
        super().__init__()
        model: Any = config.model
        self.depth = model.depth
        self.tokens = nn.Embedding(config.layout.vocabulary, model.width)
        self.positions = nn.Embedding(config.layout.length, model.width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                model.width, model.heads, model.hidden, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(model.depth * (1 if model.tied else model.most_unrolls(config.layout)))
        )
        self.norm = nn.LayerNorm(model.width)
        self.head = nn.Linear(model.width, config.layout.classes)

    def forward(self, tokens: Tensor, unrolls: int, dense: bool) -> Tensor:
        """[examples, classes, readouts]."""
        x = self.tokens(tokens) + self.positions.weight
        logits = []
        for unroll in range(unrolls):
            for block in range(self.depth):
                x = self.layers[(unroll * self.depth + block) % len(self.layers)](x)
            if dense or unroll == unrolls - 1:
                logits.append(self.head(self.norm(x[:, -1])))
        return torch.stack(logits, dim=-1)


def train(chosen: dict[str, Any], fixed: dict[str, Any], times: int, examples: int, split: Split) -> None:
    """One trial of the stock side."""
    from ray import tune

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    config = TrialConfig.model_validate(nest(fixed | chosen.get("winner", chosen)))
    task, loop, levels = config.task, config.model.loop, config.task.levels()
    model = StockLoop(config)
    optimizer = Optimizer(model, config.train)

    def batch_of(split: Split, step: int, size: int, own: range) -> Batch:
        return task.encode(task.draw(Draws.at(0, split, step, size), own), config.layout, own)

    def loss_of(batch: Batch, level: int, dense: bool) -> Tensor:
        logits = model(batch.tokens, loop.scored(level), dense)
        return nn.functional.cross_entropy(logits, batch.targets_by_step(logits.shape[-1])[:, 0])

    held_out = {level: batch_of(split, 0, examples // len(levels), range(level, level + 1)) for level in levels}
    for part in range(times):
        for step in range(part * config.steps // times, (part + 1) * config.steps // times):
            own = levels[step % len(levels) :][:1] if loop.kind == "aligned" else levels
            loss = loss_of(batch_of("train", step, config.train.batch_size, own), own.start, config.dense)
            gradients = torch.autograd.grad(loss, list(optimizer.parameters.values()), materialize_grads=True)
            rate = learning_rate(config.train, step / config.steps, (step + 1) / config.steps)
            optimizer.step([gradient.contiguous() for gradient in gradients], rate)
        with torch.no_grad():
            losses = [float(loss_of(batch, level, dense=False)) for level, batch in held_out.items()]
        tune.report({"loss": sum(losses) / len(losses)})


def tune_space(region: Region) -> dict[str, Any]:
    from ray import tune

    return {
        path: tune.choice(list(map(axis.value, axis.steps))) if axis.discrete else tune.loguniform(axis.low, axis.high)
        for path, axis in region.ranges.items()
    }


def stock_repeat(valid: ValidSpace, family: str, seed: int, home: Path) -> None:
    """A search at each budget, and then all its winners once more."""
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    space = valid.space

    def fit(fixed: dict[str, Any], ranges: dict[str, Any], split: Split, **options: Any) -> Any:
        callback = MLflowLoggerCallback(f"sqlite:///{home / 'mlflow.db'}", experiment_name="stock")
        sizes = {"times": space.eval.times, "examples": space.eval.examples}
        results = tune.Tuner(
            tune.with_parameters(train, fixed=fixed, split=split, **sizes),
            param_space=ranges,
            tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True, **options),
            run_config=tune.RunConfig(storage_path=str(home), callbacks=[callback], verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        return results

    winners = []
    for name, (own_family, _, _) in contenders(space).items():
        if own_family == family:
            region = valid.configs_by_arm[name].region
            written = flatten(region.arm.model_dump(include={"task", "model", "train", "budget"}, exclude_none=True))
            fixed = {path: value for path, value in written.items() if path not in region.ranges}
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=space.search.startup_trials)
            search = {
                "search_alg": OptunaSearch(sampler=sampler),
                "scheduler": ASHAScheduler(max_t=space.eval.times, reduction_factor=2),
                "num_samples": space.search.trials_per_arm,
                "max_concurrent_trials": usable_cpus(),
            }
            winners.append(fixed | fit(fixed, tune_space(region), "val", **search).get_best_result().config)
    fit({}, {"winner": tune.grid_search(winners)}, "test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1, help="those of the stock side that are measured")
    parser.add_argument("--set", action="append", default=[], help="as for a launch")
    parser.add_argument("--out", help="keep our study here; the folder must not hold it yet")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    os.environ.update(QUIET_ENVIRONMENT, RAY_AIR_NEW_OUTPUT="0")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        folder = Folder(Path(arguments.out or scratch, SPACE))
        if folder.path.exists():
            raise SystemExit(f"{folder.path} exists. Choose another --out.")
        flags = [f"--set={setting}" for setting in arguments.set]
        ours = launch("--space", SPACE, "--out", str(folder.path.parent), *flags).seconds
        needed = {family: len(costs) for family, costs in Results(folder).costs.items()}

        valid = read_space(SPACE, settings=arguments.set)
        a_repeat: dict[str, float] = defaultdict(float)
        with connect(Request()):
            for family, repeat in itertools.product(needed, range(arguments.repeats)):
                started = time.monotonic()
                stock_repeat(valid, family, repeat, Path(scratch))
                a_repeat[family] += (time.monotonic() - started) / arguments.repeats
    stock = sum(count * a_repeat[family] for family, count in needed.items())
    for family, count in needed.items():
        print(f"{family}: {count} repeats, of {a_repeat[family]:.0f} s each with stock parts")
    print(f"ours: {ours:.0f} s. Stock, scaled from {arguments.repeats} repeats a family: {stock:.0f} s")
    found = {"ratio": stock / ours, "seconds": ours, "stock_seconds": stock}
    print(json.dumps(found) if arguments.json else f"ratio: {found['ratio']:.1f}")


if __name__ == "__main__":
    main()
