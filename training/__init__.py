"""The papers' losses and a training loop. The entry point is `siamedge.training.train.train`."""
