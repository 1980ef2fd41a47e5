"""Data that can be put back at the exact sample where a checkpoint was taken."""

from composer_ft.data.loader import ResumableLoader
from composer_ft.data.mixture import Mixture

__all__ = ["Mixture", "ResumableLoader"]
