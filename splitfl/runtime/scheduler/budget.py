"""The scheduler's part in DP-SGD: it asks before each step, and ends the run once an owner's budget is spent."""

import logging
import math

from splitfl.core.errors import ProtocolError
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.transport.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


class BudgetRequests(SchedulerExtension):
    def allows_step(self, manager: Manager, command: pb.Train) -> bool:
        quorum = manager.quorum
        answers = quorum.ask_each(manager.step, "budget", "ask_budget", dict.fromkeys(quorum.topology.present, command))
        budgets: dict[str, pb.Budget] = {head: answers[head] for head in quorum.heads}
        for head, budget in budgets.items():
            if not (0 <= budget.epsilon < math.inf and 0 < budget.delta < 1):
                raise ProtocolError(head, "a budget that is none")
        manager.reporter.spend(max(one.epsilon for one in budgets.values()), max(one.delta for one in budgets.values()))
        if not any(budget.is_spent for budget in budgets.values()):
            return True
        log.warning(
            "The budget of privacy.dp is spent, so the run ends at step %d of %d. More steps need a new run.",
            manager.step,
            manager.total,
        )
        return False
