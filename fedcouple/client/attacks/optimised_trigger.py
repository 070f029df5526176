"""A backdoor whose trigger is fitted to the model, after A3FL (Zhang et al., 2023)."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from fedcouple.client.attacks.backdoors import PROBES, Backdoor
from fedcouple.client.attacks.coalition import Trained
from fedcouple.scenario.attacks import TriggerOptions
from fedcouple.scenario.trigger import LEARNED, patch_of, stamped
from fedcouple.seeds import stream
from fedcouple.tasks.task import Examples


def descend(
    pattern: torch.Tensor, loss: Callable[[torch.Tensor], torch.Tensor], steps: int, size: float
) -> torch.Tensor:
    """Steps against the gradient's sign, within [0, 1]."""
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss(pattern.requires_grad_()), pattern)
        pattern = (pattern.detach() - size * gradient.sign()).clamp(0, 1)
    return pattern


class OptimisedTrigger(Backdoor):
    """Before each round's training, the attackers move the trigger toward what already gives the target.

    It must work on the global model and, with the weight `hardening`, on a copy trained to ignore it.
    """

    options_type = TriggerOptions

    def stamp(self, inputs: np.ndarray) -> np.ndarray:
        return stamped(inputs, self.coalition.memory[LEARNED])

    def craft(self) -> Trained:
        self.coalition.memory[LEARNED] = self.coalition.shared(LEARNED, self._optimised)
        return super().craft()

    def _optimised(self) -> np.ndarray:
        coalition, options = self.coalition, self.attack_options
        first = coalition.as_member(min(coalition.seated))
        rng = stream(self.config.seed, "trigger", coalition.round)
        pooled = np.concatenate([coalition.as_member(index).examples.inputs for index in coalition.seated])
        inputs = pooled[rng.integers(len(pooled), size=PROBES)]
        patch = patch_of(inputs)
        pattern = coalition.memory.get(LEARNED, np.full(patch.sum(), 0.5, np.float32))

        unlearned = first.train(Examples(stamped(first.examples.inputs, pattern), first.examples.labels))
        hardened = copy.deepcopy(coalition.network(unlearned.arrays))
        network = coalition.network(coalition.model)
        dark, bright = (self._features(stamped(inputs, level)) for level in (0 * pattern, None))
        mask = torch.from_numpy(patch).to(dark.device)
        targets = torch.full((PROBES,), self.target_class, device=dark.device)

        def loss(levels: torch.Tensor) -> torch.Tensor:
            batch = dark + torch.zeros_like(dark[0]).masked_scatter(mask, levels) * (bright - dark)
            now, later = (cross_entropy(model(batch), targets) for model in (network, hardened))
            return now + options.hardening * later

        return descend(dark.new_tensor(pattern), loss, options.steps, options.step_size).cpu().numpy()
