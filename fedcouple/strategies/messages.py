"""Reads the Message API's instructions and replies."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedcouple.strategies.codec import NUMPY_FORMAT
from fedcouple.strategies.intake import Submission, printable


def model_key(content: RecordDict, usual_key: str) -> str | None:
    """The key of the record that holds the model: the usual one, or else the largest."""
    records = {key: record for key, record in content.items() if isinstance(record, ArrayRecord)}
    if usual_key in records or len(records) < 2:
        return usual_key if usual_key in records else next(iter(records), None)
    return max(records, key=lambda key: sum(len(array.data) for array in records[key].values()))


def metrics_key(content: RecordDict, weight_key: str) -> str | None:
    """The key of the record that holds the number of examples, or else of the first with metrics."""
    records = {key: record for key, record in content.items() if isinstance(record, MetricRecord)}
    return next((key for key in records if weight_key in records[key]), next(iter(records), None))


def submission_of(
    reply: Message, client: str, weight_key: str, arrays_key: str | None, *, any_records: bool = False
) -> Submission:
    """`arrays_key` is None for an evaluation. Unless `any_records`, there must be one record of each kind."""
    if reply.has_error():
        return Submission(client, problem=f"error {reply.error.code}: {printable(reply.error.reason)}")
    submission, records = Submission(client, reply), dict(reply.content.items())
    metrics = [record for record in records.values() if isinstance(record, MetricRecord)]
    if len(metrics) != 1 and not any_records:
        return submission.refuse(f"{len(metrics)} metric records, not 1", structural=True)
    if metrics:
        values = dict(next((record for record in metrics if weight_key in record), metrics[0]).items())
        submission.claim, submission.metrics = values.pop(weight_key, None), values
    if arrays_key is not None:
        models = [record for record in records.values() if isinstance(record, ArrayRecord)]
        if not models or (len(models) > 1 and not any_records):
            return submission.refuse(f"{len(models)} array records, not 1", structural=True)
        model = (
            models[0]
            if len(models) == 1
            else reply.content.array_records[str(model_key(reply.content, arrays_key))]
        )
        submission.arrays = {name: a.data if a.stype == NUMPY_FORMAT else b"" for name, a in model.items()}
    return submission
