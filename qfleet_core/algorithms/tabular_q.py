"""Tabular Q-learning (Watkins and Dayan, 1992) and double Q-learning (van Hasselt, 2010)."""

import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithms.base import Algorithm, Updater, UpdateResult
from qfleet_core.algorithms.off_policy import PRIORITY_OFFSET
from qfleet_core.algorithms.q_learning import QAdder, QPolicy
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.networks.base import Network
from qfleet_core.networks.q_table import QTable
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.run_plan import RunPlan


class TabularQAdder(QAdder):
    """Builds n-step transitions for a table."""

    @property
    def truncates_on_exploration(self) -> bool:
        """Always true, so that the table converges to the greedy policy's values."""
        return True


class TabularQUpdater(Updater):
    """Moves table entries towards their TD targets. It has no gradient and no optimizer."""

    network: QTable

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        super().__init__(network, plan, learner_group, executor)
        self._step_size = self.weights.vector.new_tensor(self.settings.lr)
        self._updated_tables: Tensor | None = None

    def take_step(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        """Choose the table that each transition updates, and take the step."""
        shape = batch.reward.shape
        choices = torch.randint(len(self.network.tables), shape, generator=self.generator)
        if self._updated_tables is None:
            self._updated_tables = batch.action.new_zeros(shape)
        self._updated_tables.copy_(choices, non_blocking=True)
        return super().take_step(batch)

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the fraction of its TD error by which an entry moves."""
        self._step_size.fill_(learning_rate)

    @torch.no_grad()
    def compute_step(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        """Apply the Q-learning update of every transition in `batch` at once."""
        network = self.network
        device = batch.action.device
        tables = network.tables.data
        table_count, state_count, head_count, choice_count = tables.shape

        # With two tables, each transition updates one. That one selects the next action, and the
        # other evaluates it.
        updated_table = self._updated_tables
        assert updated_table is not None
        other_table = table_count - 1 - updated_table
        next_state = network.compute_state_index(batch.next_observation)
        next_q_values = network.masker(tables[updated_table, next_state], batch.next_observation)
        next_action = next_q_values.argmax(2, keepdim=True)
        next_value = tables[other_table, next_state].gather(2, next_action).mean((1, 2))

        state = updated_table * state_count + network.compute_state_index(batch.observation)
        head = state[:, None] * head_count + torch.arange(head_count, device=device)
        entries = head * choice_count + batch.action
        q_value = tables.take(entries).mean(1)
        td_error = batch.reward + batch.discount * next_value - q_value

        # An entry that occurs k times moves as far as k updates would, towards their mean target.
        occurrences = _count_occurrences(entries.flatten()).view_as(entries)
        step_sizes = (1 - (1 - self._step_size) ** occurrences) / occurrences
        changes = step_sizes * (batch.weight * td_error)[:, None]
        tables.view(-1).index_add_(0, entries.flatten(), changes.flatten())
        metrics = {"loss": td_error.square(), "q": q_value}
        return UpdateResult(metrics, priorities=td_error.abs() + PRIORITY_OFFSET)


def _count_occurrences(values: Tensor) -> Tensor:
    """Return, for each element of the vector `values`, how many elements equal it."""
    ordered = values.sort().values
    return torch.searchsorted(ordered, values, right=True) - torch.searchsorted(ordered, values)


TABULAR_Q = Algorithm(QTable, QPolicy, TabularQUpdater, adder=TabularQAdder, static_step=True)
