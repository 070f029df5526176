"""An ordinary Flower client. It knows nothing of fedcouple."""

import warnings

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.exceptions import ConvergenceWarning

from sklearn_example import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model = task.model_with(message.content["arrays"].to_numpy_ndarrays())
    inputs, labels = task.load_data(context, int(message.content["config"]["server-round"]))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        task.fit(model, inputs, labels)
    arrays = ArrayRecord([model.coef_, model.intercept_])
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
