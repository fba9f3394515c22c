from .data.datasets import ExperimentDataset as ExperimentDataset
from .errors import InputError as InputError
