"""The numbers that belong to one task."""

from study.analysis.by_task.path_star import clever_hans

FINDINGS = [clever_hans]
"""What adds a task's own findings to a study's."""
