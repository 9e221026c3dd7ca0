"""The study file: its schema, and reading it."""

from farfield.study.loading import StudyLike, load_study
from farfield.study.models import Model
from farfield.study.schema import Study

__all__ = ["Model", "Study", "StudyLike", "load_study"]
