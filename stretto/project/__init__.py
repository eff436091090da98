"""A project is a folder: `agents/*.md`, `workflows/*.md`, `steps.py` and `stretto.toml`."""

from stretto.project.loading import Project, load_project, load_workflow, named, parse_workflow
from stretto.project.settings import load_settings

__all__ = ["Project", "load_project", "load_settings", "load_workflow", "named", "parse_workflow"]
