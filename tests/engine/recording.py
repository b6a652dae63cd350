"""Records the losses and the weight change of a run."""

import torch
from mmengine.hooks import Hook


def get_weights(runner):
    return torch.cat([weight.detach().flatten().cpu() for weight in runner.model.parameters()])


class Recorder(Hook):
    capturable = True

    def before_train(self, runner):
        self.initial_weights, self.losses = get_weights(runner), []
        if runner.step_hook:  # otherwise this hook would cause a new trace in each short epoch
            runner.step_hook._has_user_code = False

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append(outputs["loss"].detach())
        self.is_replayed = bool(runner.step_hook and runner.step_hook.step.graphs._graphs)
