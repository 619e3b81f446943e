"""Detects trials that make no progress, because their worker is silent or their storage fails."""

import time
from collections import Counter

PATIENCE_SECONDS = 300.0
# A worker is also silent while it scores a large slice. So the limit on silence is at least this many times the longest
# silence that has ended well, and it grows by this factor each time that a trial's worker is given up.
_SILENCE_FACTOR = 4
_NOTICE_AFTER = 0.1  # the share of the patience after which the user is told of a silence
_LONGEST_TICK = 5.0  # a longer gap between ticks means that the launch itself was suspended or busy


class Watchdog:
    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._silence: dict[str, float] = {}  # in seconds, by trial
        self._longest_silence = 0.0
        self._given_up: Counter[str] = Counter()
        self._storage_errors: dict[str, tuple[float, str]] = {}  # by trial: the first error's time, the last's text
        self._last_tick = time.monotonic()

    def hung(self, with_a_worker: list[str]) -> dict[str, float]:
        """Advances the clock, and returns the trials whose worker should be killed, with its seconds of silence.

        `with_a_worker` has the ids of all trials that have a worker now.
        """
        now = time.monotonic()
        elapsed = min(now - self._last_tick, _LONGEST_TICK)
        self._last_tick = now
        before = self._silence
        self._silence = {trial: before[trial] + elapsed if trial in before else 0.0 for trial in with_a_worker}
        hung = {trial: seconds for trial, seconds in self._silence.items() if seconds > self._limit(trial)}
        self._given_up.update(hung.keys())
        for trial in hung:
            self.forget(trial)
        return hung

    def heard_from(self, trial: str) -> None:
        """Records that the trial's worker has sent a message."""
        self._longest_silence = max(self._longest_silence, self._silence.get(trial, 0))
        self.forget(trial)

    def forget(self, trial: str) -> None:
        """Stops timing the silence of the trial's worker."""
        self._silence.pop(trial, None)

    def forget_storage_error(self, trial: str) -> None:
        self._storage_errors.pop(trial, None)

    def waits_for_storage(self, trial: str, error: str) -> bool:
        """Records the trial's storage error, and says whether it should keep waiting. `error` is empty if none."""
        if not error:
            self.forget_storage_error(trial)
            return False
        since, _ = self._storage_errors.get(trial, (time.monotonic(), ""))
        self._storage_errors[trial] = (since, error)
        return time.monotonic() - since < self.patience

    def notices(self) -> list[str]:
        usual = max(_NOTICE_AFTER * self.patience, 2 * self._longest_silence)
        notices = [
            f"No word from the worker of {trial}, which is replaced if that lasts {self._limit(trial):.0f} s."
            for trial, seconds in self._silence.items()
            if seconds > usual
        ]
        if self._storage_errors:
            _, error = next(iter(self._storage_errors.values()))
            notices.append(f"The storage fails, and trials wait up to {self.patience:.0f} s for it. {error}")
        return notices

    def _limit(self, trial: str) -> float:
        """The seconds of silence after which the trial's worker is given up."""
        first_limit = max(self.patience, _SILENCE_FACTOR * self._longest_silence)
        return float(first_limit * _SILENCE_FACTOR ** self._given_up[trial])
