"""A deployment's round loop, which has no seed and no truth, with its clients in the test's process."""

from fedcouple.client.app import train
from fedcouple.scenario.truth import Scenario
from fedcouple.server.clients import SimulatedClients
from fedcouple.server.loop import run_job
from tests.support import LocalGrid


def run_deployed(job, answer=lambda instruction: train(instruction, None)):
    grid = LocalGrid(answer, 3)
    run_job(grid, job, SimulatedClients(grid, Scenario(job.config)))
