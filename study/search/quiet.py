"""Uses Optuna without warnings, logs or changes to the environment, as a notebook that reads a study imports it too."""

import importlib
import logging
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING


def import_quietly(name: str) -> ModuleType:
    """Imports a module without its warnings, and removes any environment variables that it sets.

    Optuna's progress bar warns in a notebook, and scikit-learn sets variables for OpenMP.
    """
    variables = set(os.environ)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = importlib.import_module(name)
    for added in set(os.environ) - variables:
        del os.environ[added]
    return module


if TYPE_CHECKING:
    import optuna
else:
    optuna = import_quietly("optuna")


def quiet_study(sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    """A new Optuna study, without the log line that announces it."""
    logger = logging.getLogger("optuna")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return optuna.create_study(sampler=sampler)
    finally:
        logger.setLevel(level)
