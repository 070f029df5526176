"""An ordinary Flower client. It knows nothing of fedcouple."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from optimiser_example import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    server_round = int(message.content["config"]["server-round"])
    torch.manual_seed(1000 * server_round + int(context.node_config["partition-id"]))
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = task.load_data(context, server_round)
    loss = task.train(model, inputs, labels)
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(labels)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )
