"""Analyses that apply to only one task, with a module for each task."""

from study.analysis.by_task.path_star import clever_hans

FINDINGS = [clever_hans]
"""The functions that yield task-specific findings. Each is called for every study, and checks the task itself."""
