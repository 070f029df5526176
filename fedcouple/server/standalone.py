"""What Flower's runtime provides, for apps that run without a SuperLink."""

from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

FIRST_NODE = SUPERLINK_NODE_ID + 1


def set_identity(run_id: int = 1, node_id: int = SUPERLINK_NODE_ID) -> None:
    """Each new message copies these, and none can be made without."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, node_id


class StandaloneGrid(Grid):
    """The part of a grid that does not depend on how messages travel."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)
