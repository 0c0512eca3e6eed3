"""A task's circuit: the few heads that decide whether the model does that task or a rival."""
