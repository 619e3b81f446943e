"""Notices trials that get nowhere: their worker is silent, or their storage fails."""

import time
from collections import Counter

PATIENCE_SECONDS = 300.0
# Scoring a large slice is silent too, so a trial gets this many times as long as any silence that ended well, and
# as long again each time that its worker was given up.
_ALLOWANCE = 4
_TOLD_AFTER = 0.1  # of the patience
_LONGEST_TICK = 5.0  # a longer gap was the launch's own: it was suspended, or busy


class Watch:
    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._silence: dict[str, float] = {}  # in seconds, by trial
        self._longest_silence = 0.0
        self._given_up: Counter[str] = Counter()
        self._storage_errors: dict[str, tuple[float, str]] = {}  # since when, and the latest
        self._ticked = time.monotonic()

    def hung(self, with_a_worker: list[str]) -> dict[str, float]:
        """Those of the trials whose worker is to be given up now, with how long it has been silent."""
        now = time.monotonic()
        passed = min(now - self._ticked, _LONGEST_TICK)
        self._ticked = now
        self._silence = {trial: self._silence.get(trial, -passed) + passed for trial in with_a_worker}
        hung = {trial: seconds for trial, seconds in self._silence.items() if seconds > self._limit(trial)}
        self._given_up.update(hung.keys())
        for trial in hung:
            self.forget(trial)
        return hung

    def heard(self, trial: str) -> None:
        self._longest_silence = max(self._longest_silence, self._silence.get(trial, 0))
        self.forget(trial)

    def forget(self, trial: str) -> None:
        self._silence.pop(trial, None)

    def waits_for_storage(self, trial: str, error: str) -> bool:
        """`error` is empty once the storage works again."""
        if not error:
            self._storage_errors.pop(trial, None)
            return False
        since, _ = self._storage_errors.get(trial, (time.monotonic(), ""))
        self._storage_errors[trial] = (since, error)
        return time.monotonic() - since < self.patience

    def notices(self) -> list[str]:
        usual = max(_TOLD_AFTER * self.patience, 2 * self._longest_silence)
        notices = [
            f"No word from the worker of {trial}, which is replaced if that lasts {self._limit(trial):.0f} s."
            for trial, seconds in self._silence.items()
            if seconds > usual
        ]
        for _, error in list(self._storage_errors.values())[:1]:
            notices.append(f"The storage fails, and trials wait up to {self.patience:.0f} s for it. {error}")
        return notices

    def _limit(self, trial: str) -> float:
        return float(max(self.patience, _ALLOWANCE * self._longest_silence) * _ALLOWANCE ** self._given_up[trial])
