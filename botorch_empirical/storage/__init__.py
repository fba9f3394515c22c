"""Priors as files of tensors and JSON. Loading runs no code from the file."""

from botorch_empirical.storage.codec import copy_to
from botorch_empirical.storage.files import Storable
from botorch_empirical.storage.recipes import storable

__all__ = ["Storable", "copy_to", "storable"]
