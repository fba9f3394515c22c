"""What comparisons and tests return: a table and a sentence that reads it."""

import html
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass

import pandas as pd
from torch import Tensor

LEVEL = 0.05  # of the tests that the verdicts report
SHOWN_TASKS = 5


class Result(ABC):
    """Prints as a table with its verdict, in a terminal and in a notebook."""

    @property
    @abstractmethod
    def verdict(self) -> str:
        """What the figures say, in plain words."""

    @abstractmethod
    def to_dataframe(self) -> pd.DataFrame:
        """The figures, as a new table."""

    def _shown(self) -> pd.DataFrame:
        return self.to_dataframe()

    def __repr__(self) -> str:
        table = self._shown().to_string(float_format="{:.4g}".format)
        return f"{table}\n{self.verdict}"

    def _repr_html_(self) -> str:
        table = self._shown().to_html(float_format="{:.4g}".format)
        return f"{table}\n<p>{html.escape(self.verdict)}</p>"


@dataclass(frozen=True, repr=False)
class Figures(Result):
    """A result whose fields are all single numbers."""

    def to_dataframe(self) -> pd.DataFrame:
        return pd.DataFrame(asdict(self), index=[""])


@dataclass(frozen=True, eq=False, repr=False)
class PriorComparison(Result):
    """Priors ranked by their MMD from the data, lowest first.

    Attributes:
        table: One row for each prior, best first.
        task_scores: The MMD of each task (rows) under each prior (columns).
        tied: The other priors that the data cannot tell from the best.
    """

    table: pd.DataFrame
    task_scores: pd.DataFrame
    tied: tuple[str, ...]

    @property
    def best(self) -> str:
        """The name of the prior that fits best."""
        return self.table.index[0]

    @property
    def verdict(self) -> str:
        if len(self.table) == 1:
            return f"{self.best!r} is the only candidate."
        if not self.tied:
            return f"{self.best!r} fits best, by more than chance would explain."
        others = " or ".join(map(repr, self.tied))
        return f"{self.best!r} leads, but it cannot be told apart from {others}."

    def to_dataframe(self) -> pd.DataFrame:
        return self.table.copy()


@dataclass(frozen=True, eq=False, repr=False)
class PriorCheck(Result):
    """Whether the data could have come from a prior, and how they differ.

    Attributes:
        p_value: The chance of so large a misfit if the prior were right.
        bias: The mean residual. Positive when outcomes lie above the predictions.
        spread: The residuals' standard deviation. Above 1, the prior is too confident.
        coverage: The share of outcomes inside their central 95% interval.
        residuals: `N` normal scores, independent N(0, 1) if the prior is right.
        table: The same figures for each task, worst first.
    """

    p_value: float
    bias: float
    spread: float
    coverage: float
    residuals: Tensor
    table: pd.DataFrame

    @property
    def worst_tasks(self) -> list[int]:
        """The tasks' positions in the input, worst fit first."""
        return self.table.index.tolist()

    @property
    def verdict(self) -> str:
        finding = "do not reject this prior"
        if self.p_value <= LEVEL:
            finding = "reject this prior"
            if abs(self.spread - 1) > max(0.1, abs(self.bias) / 2):
                finding += f" as too {'confident' if self.spread > 1 else 'cautious'}"
        return (
            f"The data {finding} (p = {self.p_value:.2g}). "
            f"Bias {self.bias:+.2f} (ideal 0), spread {self.spread:.2f} (ideal 1), "
            f"95% intervals cover {self.coverage:.0%}."
        )

    def to_dataframe(self) -> pd.DataFrame:
        return self.table.copy()

    def _shown(self) -> pd.DataFrame:
        return self.table.head(SHOWN_TASKS).rename_axis("worst tasks")


@dataclass(frozen=True, repr=False)
class TwoSampleTest(Figures):
    """Whether two samples come from one distribution.

    Attributes:
        p_value: The chance of so large a discrepancy if they did.
        mmd: The unbiased squared MMD of the tested halves, under the fitted kernel.
    """

    p_value: float
    mmd: float

    @property
    def verdict(self) -> str:
        finding = "differ" if self.p_value <= LEVEL else "cannot be told apart"
        return f"The two samples {finding} (p = {self.p_value:.2g})."


@dataclass(frozen=True, repr=False)
class GroupTest(Figures):
    """Whether named groups of tasks deserve separate priors.

    Attributes:
        p_value: The chance that shuffled labels save as many bits.
        bits: The bits saved on each task by coding the groups apart.
        excess_bits: `bits` less what shuffled labels save on average.
    """

    p_value: float
    bits: float
    excess_bits: float

    @property
    def verdict(self) -> str:
        if self.p_value <= LEVEL:
            return f"The groups differ (p = {self.p_value:.2g}): try a prior for each."
        return f"The groups cannot be told apart (p = {self.p_value:.2g}): pool them."


@dataclass(frozen=True, repr=False)
class PriorSize(Figures):
    """How much a prior leaves open.

    Attributes:
        bits: The bits needed to describe one task, down to the noise.
        effective_rank: The exponential of the entropy of the covariance's spectrum.
    """

    bits: float
    effective_rank: float

    @property
    def verdict(self) -> str:
        return (
            f"A task takes {self.bits:.1f} bits to describe "
            f"and varies in about {self.effective_rank:.1f} directions."
        )
