import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests run in several processes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
